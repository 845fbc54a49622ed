# The default of every option is in pipeline/core/options.py, and docs/options.md explains them.
defaults:
  - prefold_defaults
  - hardware: auto
  - model: smollm2_360m
  - speculation: none
  - executor: local
  - dataset: demo
  - dag: generate
  - _self_
