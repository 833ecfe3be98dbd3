site_name: funnet
site_description: Purely functional neural networks on JAX, with every backward pass written by hand.
site_dir: build/site
use_directory_urls: false  # So that the built pages open from the disk.
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

nav:
  - A tour: index.md
  - Networks:
      - The contract: contract.md
      - Layers and losses: layers.md
      - Sequences: sequences.md
      - Generating text: generating.md
      - Combinators: combinators.md
      - Example networks: examples.md
  - Backward passes:
      - Every backward, derived: derivations.md
      - Writing your own: writing.md
      - Checking: checking.md
      - Looking inside a network: inspecting.md
      - New learning rules: rules.md
      - Each example's gradient: statistics.md
      - Formula graphs: graphs.md
      - Autodiff, Flax and Equinox: autodiff.md
  - Training:
      - Training: training.md
      - Long runs: monitoring.md
      - Several devices: devices.md
      - Fine-tuning: finetuning.md
      - Regression: regression.md
      - Native kernels: native.md
      - Data files: data.md
      - Saving and resuming: checkpoints.md
      - Exporting: export.md
      - The command: command.md
  - Choosing funnet:
      - From Flax, PyTorch or stax: porting.md
      - Speed: speed.md
      - Measurements: measurements.md
      - Limits and promises: limits.md
  - API reference:
      - Contract: reference/contract.md
      - Layers and losses: reference/layers.md
      - Combinators: reference/combinators.md
      - Analysis: reference/analysis.md
      - Training and data: reference/training.md
      - Formula graphs: reference/graph.md
  - Contributors:
      - Architecture: architecture.md
      - Contributing: contributing.md

theme:
  name: material
  font: false  # The pages load nothing from elsewhere.
  features: [navigation.sections, toc.integrate, navigation.footer, content.code.copy]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [scripts/manual_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 2
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            line_length: 100
            members_order: source
            filters: ["!^_", "^__(call|getitem|iter|rshift)__$"]
            merge_init_into_class: true
            show_bases: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
