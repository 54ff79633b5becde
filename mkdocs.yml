site_name: faltung
site_description: Train and run convolutional networks with PyTorch's API
site_dir: out/site
use_directory_urls: false # so that the site also opens from files
strict: true
exclude_docs: /site/*.py
hooks: [docs/site/hooks.py]
watch: [README.md, CONTRIBUTING.md]
extra_css: [site/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Guides:
      - Installation: install.md
      - Write and train:
          - Training: training.md
          - Images and pretrained networks: vision.md
          - Saving and loading: files.md
          - Mixed precision: precision.md
          - Several processes: distributed.md
          - Torch7, dpnn and deepnet: torch7.md
      - PyTorch:
          - Using faltung with PyTorch: with-pytorch.md
          - Porting a script: from-pytorch.md
      - Deploy:
          - Freezing a model: deployment.md
          - Streaming: streaming.md
          - The C library: c-library.md
          - ONNX: onnx.md
      - GPUs:
          - CUDA: cuda.md
          - CUDA graphs: cuda-graphs.md
      - Performance: performance.md
      - Errors and limits: limits.md
  - Reference: # docs/site/hooks.py adds a page for each module
      - Overview: reference/README.md
  - Internals:
      - Contributing: contributing.md
      - Architecture: internals/architecture.md
      - Adding an op: internals/adding-an-op.md
      - Testing: internals/testing.md
      - CPU kernels: internals/cpu-kernels.md
      - Fusion: internals/fusion.md
      - CUDA: internals/cuda.md
      - File formats: internals/file-formats.md

theme:
  name: material
  font: false # The reader's own fonts need no download.
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [public_api]
            docstring_style: google
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^__init__$"]
            heading_level: 3
            members_order: alphabetical
            merge_init_into_class: true
            group_by_category: false
            separate_signature: true
            line_length: 80
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_root_toc_entry: false
            show_source: false
