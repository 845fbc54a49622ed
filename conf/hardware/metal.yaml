# @package _global_
defaults:
  - mlx
  - _self_
hardware:
  backend: metal
