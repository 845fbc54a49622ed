# @package _global_
# Throughput by the size of a step and the number of rows in flight.
defaults:
  - benchmark
  - _self_
hydra:
  sweeper:
    params:
      scheduler.max_running: 1,16,64,256
      scheduler.chunk_tokens: 128,512,2048
