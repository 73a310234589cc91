site_name: subnetlap
site_description: Uncertainty for a trained PyTorch model, without retraining
use_directory_urls: false # so that site/index.html opens with no server
exclude_docs: |
  *.py
  __pycache__/
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site loads nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: indigo }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo }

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
            extensions: [docs/docstrings.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "!^(saved|restore)$", "^__getitem__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start: [index.md, install.md, tutorial.md]
  - Guides:
      - guides/text.md
      - guides/tagging.md
      - guides/downloaded.md
      - guides/laplace-lora.md
      - guides/images.md
      - guides/tabular.md
      - guides/deployed.md
      - guides/wrong-labels.md
      - guides/second-task.md
      - guides/active-learning.md
      - guides/optimisation.md
  - Manual:
      - predicting.md
      - whole-layers.md
      - choosing-a-subnet.md
      - data.md
      - outputs.md
      - language-models.md
      - calibrating.md
      - decisions.md
      - saving.md
      - serving.md
      - shift.md
      - updating.md
      - attribution.md
      - gradients.md
      - supported-models.md
      - scaling.md
      - extending.md
      - laplace-torch.md
  - Explanation: [method.md, results.md, performance.md]
  - Reference: [reference.md, file-format.md, contributing.md]
