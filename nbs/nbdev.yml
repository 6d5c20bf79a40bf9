project:
  output-dir: _docs

website:
  title: "nuisood"
  site-url: "/"
  description: "Find out-of-distribution images that share a background, scanner or style with the training data."
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
