site_name: curri-plugins
site_dir: build/manual
use_directory_urls: false

# The site is built from the repository's root, so that the same relative links work in both.
docs_dir: .
exclude_docs: |
  *
  !/README.md
  !/CHANGELOG.md
  !/docs/**
  !/integration_examples/**
  !/benchmarks/results/*.md
  !/benchmarks/results/*.png
  !/curri_plugins/plugins/protocols.py
  !/curri_plugins/plugins/traits.py
  !/curri_plugins/recipes/shipped/*
  !/curri_plugins/references/target.py
  /integration_examples/runs/**

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            filters: ["!^_", "^__call__$"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}

nav:
  - Home: README.md
  - docs/quickstart.md
  - Guides:
      - docs/data.md
      - docs/audit.md
      - docs/groups.md
      - docs/kl.md
      - docs/curriculum.md
      - docs/online-sampling.md
      - docs/judges.md
      - docs/evaluation.md
      - docs/compare.md
      - docs/runs.md
      - docs/other-trainers.md
      - docs/plugins.md
  - Results:
      - docs/evidence.md
      - benchmarks/results/README.md
      - docs/performance.md
      - docs/papers.md
  - Reference:
      - docs/commands.md
      - docs/reference/api.md
      - docs/reference/plugins.md
      - docs/compatibility.md
      - docs/architecture.md
      - CHANGELOG.md
