site_name: effectwrap
use_directory_urls: false
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [site.css]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            docstring_section_style: list
            filters: ["!^_", "!^(component|watcher|new_watcher|reports)$"]
            extensions: [unpack_typeddict]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
nav:
  - Home: index.md
  - Installing: install.md
  - Tutorials:
      - tutorials/exploration.md
      - tutorials/robustness.md
      - recipes.md
      - examples.md
  - Methods:
      - exploration.md
      - search.md
      - cen.md
      - representation.md
      - causal.md
      - causalcf.md
      - interventions.md
      - adaptive.md
  - Guides:
      - usage.md
      - stacking.md
      - agents.md
      - deployment.md
      - protocols.md
      - integrations.md
      - troubleshooting.md
  - Reference:
      - api.md
      - variables.md
      - envs.md
      - causalworld.md
      - architecture.md
  - Results:
      - results/method.md
      - results/exploration.md
      - results/search.md
      - results/cen.md
      - results/representation.md
      - results/causalcf.md
      - results/adaptive.md
      - results/speed.md
