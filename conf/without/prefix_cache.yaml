# @package _global_
cache:
  enabled: false
