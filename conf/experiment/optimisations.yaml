# @package _global_
# What each optimisation is worth: one job with all of them, then one without each.
defaults:
  - benchmark
  - _self_
  - override /hardware: cpu
hydra:
  sweeper:
    params:
      +without: nothing,prefix_cache,sorting,shared_attention,merged_duplicates,batching,vector_kernels
