# @package _global_
scheduler:
  max_running: 1
