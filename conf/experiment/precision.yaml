# @package _global_
# Throughput at each precision.
defaults:
  - benchmark
  - _self_
hydra:
  sweeper:
    params:
      model.precision: full,int16,int8,int4
