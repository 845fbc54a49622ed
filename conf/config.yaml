# The default of every option is in pipeline/options.py, and docs/options.md explains them.
defaults:
  - prefold_defaults
  - dag: generate
  - hardware: auto
  - model: smollm2_360m
  - dataset: demo
  - _self_
