site_name: mmsmile
site_description: Few-shot object detection with submodular losses (SMILe), on MMDetection

theme:
  name: material
  # System fonts, so that the site works offline.
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

# `mkdocs build --strict` fails on any of these warnings.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - autorefs:
      resolve_closest: true
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Parse the source without importing it, so that the build needs no torch.
            allow_inspection: false
            docstring_style: google
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Get started: get_started.md
  - User guides:
      - Train on custom data: user_guides/custom_data.md
      - Datasets: user_guides/datasets.md
      - Labeling, video and predictions: user_guides/labeling.md
      - Deployment with ONNX: user_guides/deployment.md
      - Configs: user_guides/configs.md
      - Training and testing: user_guides/training.md
      - Evaluation: user_guides/evaluation.md
      - GPU execution: user_guides/gpu.md
      - Sweeps and reports: user_guides/sweeps.md
      - Reproducing the paper: user_guides/reproduce.md
      - Converting checkpoints: user_guides/convert.md
      - Few-shot classification: user_guides/classification.md
  - Advanced guides:
      - The SMILe loss: advanced_guides/smile.md
      - The DINOv2 recipe: advanced_guides/recipe.md
      - Extending mmsmile: advanced_guides/extending.md
      - File formats: advanced_guides/file_formats.md
      - Speed: advanced_guides/speed.md
      - SMILe study: advanced_guides/study.md
  - Model zoo: model_zoo.md
  - API reference:
      - Public API: api/index.md
      - mmsmile.apis: api/apis.md
      - mmsmile.cli: api/cli.md
      - mmsmile.config: api/config.md
      - mmsmile.convert: api/convert.md
      - mmsmile.datasets: api/datasets.md
      - mmsmile.engine: api/engine.md
      - mmsmile.evaluation: api/evaluation.md
      - mmsmile.experiments: api/experiments.md
      - mmsmile.models: api/models.md
      - mmsmile.ops: api/ops.md
      - mmsmile.structures: api/structures.md
      - mmsmile.utils: api/utils.md
      - mmsmile.visualization: api/visualization.md
