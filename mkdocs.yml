# Zensical's configuration. `make docs` copies the pages to docs_dir and builds the site.
site_name: noisy_det
site_description: Find, correct and train on partly wrong annotations.
docs_dir: build/site-source
site_dir: build/site
use_directory_urls: false # The pages then open from disk.

nav:
  - Overview: README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - Choose a method: docs/choosing.md
      - Clean a YOLO set: docs/yolo.md
      - Work in a notebook: docs/notebook.md
      - Review the findings: docs/review.md
      - Check a vendor's batch: docs/batches.md
      - Merge annotators: docs/merge.md
      - Compare annotators: docs/groups.md
      - Score a model: docs/evaluate.md
      - Use other libraries: docs/libraries.md
      - Add correction to mmdetection: docs/drop-in.md
      - Add correction to mmpretrain: docs/classification.md
      - Reproduce the papers: docs/papers.md
      - Run on a GPU: docs/gpu.md
  - Reference:
      - Commands: docs/cli.md
      - Python overview: docs/api.md
      - Python signatures: docs/signatures.md
      - The output of clean: docs/clean.md
      - Formats: docs/formats.md
      - Training configs: docs/training.md
      - Data and noise: docs/data.md
      - Reliability: docs/reliability.md
  - Methods:
      - Boxes: docs/adaptive.md
      - External evidence: docs/evidence.md
      - Labels and duplicates: docs/labels.md
      - Masks: docs/masks.md
      - The dual-head method: docs/dual-head.md
  - Results:
      - Accuracy: docs/results.md
      - Speed: docs/speed.md
  - Project:
      - Architecture: docs/architecture.md
      - Contributing: CONTRIBUTING.md
      - Changelog: CHANGELOG.md

theme:
  font: false # The site then loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: lucide/sun, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: lucide/moon, name: Switch to light mode }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_section_style: list
            heading_level: 2
            line_length: 88
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
