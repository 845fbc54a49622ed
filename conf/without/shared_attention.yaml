# @package _global_
scheduler:
  share_attention: false
