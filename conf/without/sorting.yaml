# @package _global_
prefix_match:
  enabled: false
