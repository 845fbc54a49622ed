# @package _global_
hardware:
  backend: cuda
  dtype: null # bfloat16, or float16 on a GPU older than Ampere
  memory_share: 0.9
scheduler:
  max_running: 1024
  chunk_tokens: 8192
cache:
  page_size: 16
