# @package _global_
scheduler:
  merge_duplicates: false
