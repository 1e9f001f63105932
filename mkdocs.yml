site_name: Miles Core
site_description: Post-training with reinforcement learning, through plugins
strict: true
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

theme:
  name: material
  # The site asks no other server for anything.
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
plugins: [search]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - index.md
  - Getting started:
      - install.md
      - first-run.md
      - own-data.md
      - first-tool.md
      - tutorial.md
      - gpu.md
  - Data and rewards:
      - data.md
      - reasoning-gym.md
      - rewards.md
      - graders.md
      - judge.md
      - code-reward.md
  - Training:
      - training.md
      - algorithms.md
      - optimizers.md
      - roles.md
      - evaluation.md
      - runs.md
      - monitoring.md
      - configuration.md
      - python.md
      - upstream.md
  - Models:
      - models.md
      - vision.md
      - diffusion.md
  - Agents:
      - tools.md
      - openenv.md
      - terminal-tasks.md
      - agents.md
  - Speed and scale:
      - memory.md
      - async.md
      - sglang.md
      - scaling.md
      - true-on-policy.md
  - Writing plugins:
      - plugins.md
      - testing.md
      - extending.md
  - Reference:
      - glossary.md
      - settings.md
      - hooks.md
      - api.md
      - families.md
      - performance.md
      - hardware.md
      - comparison.md
      - architecture.md
      - repository/CHANGELOG.md
      - repository/CONTRIBUTING.md
