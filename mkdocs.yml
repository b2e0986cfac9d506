site_name: bcl_jax
site_description: Balanced Continual Learning and its baselines in functional JAX
site_dir: build/site
use_directory_urls: false  # So that the built pages also open without a server.
watch: [bcl_jax]

theme:
  name: readthedocs
  highlightjs: false  # It would load from a CDN.
  navigation_depth: 3

nav:
  - Learn from your data:
      - training.md
      - data.md
      - drift.md
      - pretrained.md
      - classifiers.md
      - sklearn.md
      - models.md
      - defaults.md
      - methods.md
  - Run experiments:
      - configs.md
      - results.md
      - checkpoints.md
      - hardware.md
  - Study and change it:
      - game.md
      - tradeoff.md
      - accuracy.md
      - architecture.md
      - reference.md

validation:
  nav:
    omitted_files: warn
  links:
    anchors: warn
    absolute_links: warn
    # Pages link to source files outside docs/, which MkDocs cannot tell from missing pages.
    # tests/test_docs.py checks that every link's file exists.
    not_found: info

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              warn_unknown_params: true
            docstring_section_style: list
            filters: ["!^_", "!^tree_(un)?flatten$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_root_heading: true
            show_root_full_path: false
            show_source: false
