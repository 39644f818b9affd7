site_name: memmapdict
site_description: A nested dict of memory-mapped tensors, for replay buffers, datasets and activations larger than RAM.
strict: true
# Pages are `name.html`, so the built folder can be read from a disk. Search needs a server, such as `mkdocs serve`.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: |
  /examples/
  /schemas/
watch: [CHANGELOG.md, examples, src]
hooks: [docs/site/hooks.py]
extra_css: [site/style.css]

nav:
  - Home: index.md
  - start.md
  - Guides:
      - guides/replay.md
      - guides/offline-rl.md
      - guides/images.md
      - guides/text.md
      - guides/activations.md
      - guides/many-machines.md
  - API:
      - api/index.md
      - api/stores.md
      - api/handles.md
      - api/schemas.md
      - api/training.md
      - api/replay.md
      - api/activations.md
      - api/files.md
      - api/integrity.md
      - api/settings.md
      - api/integrations.md
  - Reference:
      - Stores:
          - reference/container.md
          - reference/schemas.md
          - Joining and mapping: reference/stacking.md
          - reference/compression.md
          - reference/remote.md
          - reference/cli.md
      - Data in and out:
          - reference/datasets.md
          - reference/tables.md
          - reference/files.md
          - reference/tensordict.md
      - Training:
          - reference/training.md
          - reference/checkpoints.md
          - reference/activations.md
          - reference/integrations.md
      - Reinforcement learning:
          - reference/replay.md
          - reference/episodes.md
          - reference/demonstrations.md
  - In depth:
      - guarantees.md
      - platforms.md
      - format.md
      - performance.md
      - architecture.md
  - Changelog: CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  icon:
    logo: material/file-tree
  favicon: site/icon.svg
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - navigation.top
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      accent: custom
      toggle: {icon: material/weather-night, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      accent: custom
      toggle: {icon: material/weather-sunny, name: Light}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that one link serves in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      separator: '[\s\-,:=\[\]()"/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            extensions: [docs/site/docstrings.py]
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_", "^__(getitem|setitem|delitem|iter)__$"]
            group_by_category: false
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            line_length: 96
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_attribute_values: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_symbol_type_heading: true
