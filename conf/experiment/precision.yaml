# @package _global_
# Throughput at each precision.
defaults:
  - benchmark
  - _self_
  - override /hardware: cpu
hydra:
  sweeper:
    params:
      model.precision: full,int16,int8,int4
