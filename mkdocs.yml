site_name: sb3-ext
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., envs]
          options:
            # Constructors and their descriptions are put together on import.
            force_inspection: true
            docstring_style: sphinx
            docstring_options: {warn_unknown_params: false}
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - Tutorials:
      - tutorials/own_env.md
      - tutorials/grid.md
      - tutorials/log.md
  - choosing.md
  - from_sb3.md
  - Algorithms:
      - algorithms/reinforce.md
      - algorithms/npg.md
      - algorithms/lagrangian.md
      - algorithms/actor_critic.md
      - algorithms/acer.md
      - algorithms/rainbow.md
      - algorithms/retrace.md
      - algorithms/dqfd.md
      - algorithms/bc.md
      - algorithms/offline_dqn.md
      - algorithms/planners.md
      - algorithms/learners.md
  - Guides:
      - units.md
      - masks.md
      - extending.md
      - deploying.md
      - gridworlds.md
      - book.md
      - viewer.md
      - gallery.md
      - demonstrations.md
      - estimates.md
      - commands.md
      - zoo.md
      - comparing.md
  - Measurements:
      - results.md
      - performance.md
  - architecture.md
  - reference.md
