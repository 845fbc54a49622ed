# @package _global_
hardware:
  backend: mlx
  dtype: null # float16 on an M1 or M2, bfloat16 on another GPU, and float32 on a CPU
  memory_share: 0.6 # other programs use the same memory
scheduler:
  max_running: 256
  chunk_tokens: 2048
cache:
  page_size: 8 # keys are gathered one by one, and only whole pages are shared
