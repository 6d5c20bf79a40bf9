// Makes tables, equations and plots readable on any screen. tests/test_browser.py checks the result.

// The cells of some rows as a full grid, with a cell repeated in each place that it spans.
function grid(rows) {
  const cells = rows.map(() => []);
  rows.forEach((row, top) => {
    for (const cell of row.cells) {
      let left = 0;
      while (cells[top][left]) left++;
      for (const line of cells.slice(top, top + cell.rowSpan))
        for (let i = 0; i < cell.colSpan; i++) line[left + i] = cell;
    }
  });
  return cells;
}

// One cell that says what several did, such as the levels of an index.
function joined(tag, cells) {
  const cell = document.createElement(tag);
  for (const part of new Set(cells.filter((part) => part?.textContent.trim()))) {
    if (cell.hasChildNodes()) cell.append(", ");
    cell.append(...part.cloneNode(true).childNodes);
  }
  cell.classList.toggle("figures", tag === "td" && isFigures(cell));
  return cell;
}

// "85.4 ± 1.2" stays on one line, while a sentence may wrap.
const isFigures = (cell) => /^[^a-z]{1,18}$/i.test(cell.textContent.trim());

// The row labels are a DataFrame's index, with as many more columns as tell the rows apart.
function labelCount(body) {
  const index = body[0].findIndex((cell) => !cell.matches("th, [data-quarto-table-cell-role=th]"));
  const text = (cells) => cells.map((cell) => cell.textContent.trim()).join();
  const counts = index === 1 && body.every((row, i) => text([row[0]]) === String(i));
  const tellsApart = (n) => new Set(body.map((row) => text(row.slice(+counts, n)))).size === body.length;
  if (index > 0 && !counts) return index;
  return [1, 2, 3].map((n) => n + counts).find((n) => n < body[0].length && tellsApart(n)) ?? 1;
}

// A table of the row labels and the given columns.
function part(table, head, body, labels, columns) {
  const made = table.cloneNode();
  made.removeAttribute("id");
  made.classList.add("part");
  if (head.length) {
    const above = (column) => head.map((row) => row[column]);
    // Under several rows of headings, pandas gives the names of the index a row of their own, if it has any.
    const isNamed = head.length === 1 || !head.at(-1).at(-1).textContent.trim();
    const corner = isNamed ? head.at(-1).slice(0, labels) : [];
    made.createTHead().insertRow().append(joined("th", corner), ...columns.map((c) => joined("th", above(c))));
  }
  const rows = made.createTBody();
  for (const row of body) {
    const label = Object.assign(joined("th", row.slice(0, labels)), { scope: "row" });
    rows.insertRow().append(label, ...columns.map((column) => joined("td", [row[column]])));
  }
  return made;
}

// A table that is too wide is dealt into several, each with the row labels, so that nothing is cut off.
function fitTable(table, frame) {
  const fits = () => frame.scrollWidth <= frame.clientWidth;
  frame.replaceChildren(table);
  frame.classList.remove("tight");
  if (fits() || !table.tBodies[0]?.rows.length) return;
  const head = grid([...(table.tHead?.rows ?? [])]);
  const body = grid([...table.tBodies].flatMap((rows) => [...rows.rows]));
  const labels = labelCount(body);
  const columns = [...body[0].keys()].slice(labels);
  for (let count = 1; count <= columns.length; count++) {
    const edge = (i) => Math.ceil((i * columns.length) / count);
    const shares = Array.from({ length: count }, (_, i) => columns.slice(edge(i), edge(i + 1)));
    frame.replaceChildren(...shares.map((share) => part(table, head, body, labels, share)));
    if (table.caption) frame.firstChild.prepend(table.caption.cloneNode(true));
    if (fits()) return;
  }
  frame.classList.add("tight");
}

// Browsers don't break equations. A long one is cut at its gaps, relations and sums into pieces that wrap like words.
function fitEquation(math, frame) {
  frame.replaceChildren(math);
  if (math.scrollWidth <= math.clientWidth) return;
  const pieces = [];
  const top = math.querySelector("semantics > mrow") ?? math.querySelector("semantics > *") ?? math;
  let depth = 0;
  let isCut = true;
  for (const term of top.matches("mrow, math") ? top.children : [top]) {
    const sign = term.matches("mo") ? term.textContent : "";
    const isBinary = term.previousElementSibling?.matches(":not(mo), [form=postfix]");
    if (isCut || (!depth && isBinary && /^[=≈≤≥←+−]$/.test(sign))) {
      pieces.push(math.cloneNode());
      pieces.at(-1).setAttribute("display", "inline");
      pieces.at(-1).setAttribute("displaystyle", "true");
      if (!isCut) pieces.at(-1).append(document.createElementNS(math.namespaceURI, "mi")); // Keeps a sign's spacing.
    }
    pieces.at(-1).append(term.cloneNode(true));
    depth += term.textContent.split(/[([{]/).length - term.textContent.split(/[)\]}]/).length;
    isCut = !depth && term.matches("mspace") && parseFloat(term.getAttribute("width")) >= 1;
  }
  frame.replaceChildren(...pieces);
  for (const piece of pieces) {
    const room = frame.clientWidth / piece.getBoundingClientRect().width;
    if (room < 1) piece.style.fontSize = `${Math.max(60, 96 * room)}%`;
  }
}

function enlarge(image) {
  const dialog = Object.assign(document.createElement("dialog"), { className: "enlarged" });
  const close = Object.assign(document.createElement("button"), { textContent: "Close" });
  dialog.append(close, Object.assign(new Image(), { src: image.src, alt: image.alt }));
  dialog.onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();
  document.body.appendChild(dialog).showModal();
}

function framed(element, className) {
  const frame = Object.assign(document.createElement(element.matches("table") ? "div" : "span"), { className });
  element.replaceWith(frame);
  frame.append(element);
  return [element, frame];
}

document.addEventListener("DOMContentLoaded", () => {
  const main = document.querySelector("main");
  const tables = [...main.querySelectorAll("table")].map((table) => framed(table, "table-frame"));
  const equations = [...main.querySelectorAll("math[display=block]")].map((math) => framed(math, "equation"));
  for (const cell of main.querySelectorAll("td")) {
    cell.classList.toggle("figures", isFigures(cell));
    if (!cell.children.length) cell.textContent = cell.textContent.replaceAll(" ± ", "\u00a0±\u00a0");
  }
  for (const line of main.querySelectorAll("code.sourceCode > span"))
    line.style.setProperty("--indent", `${line.textContent.search(/\S|$/) + 2}ch`);
  let width;
  const fit = () => {
    if (width === main.clientWidth) return;
    width = main.clientWidth;
    for (const pair of tables) fitTable(...pair);
    for (const pair of equations) fitEquation(...pair);
  };
  fit();
  addEventListener("resize", fit);

  // A short report or explanation leaves no blank space in its frame.
  addEventListener("load", () => {
    for (const frame of main.querySelectorAll("iframe[srcdoc]"))
      frame.style.maxHeight = `${frame.contentDocument.documentElement.offsetHeight + 1}px`;
  });

  for (const image of main.querySelectorAll("img")) {
    Object.assign(image, { tabIndex: 0, title: "Click to enlarge", onclick: () => enlarge(image) });
    image.onkeydown = (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault(); // Or the same stroke would press Close.
      enlarge(image);
    };
  }
});
