# @package _global_
# Three drawings with two questions each. A drawing is encoded once for both.
defaults:
  - override /model: smolvlm_256m
dataset:
  path: ${prefold.conf:}/dataset/media/pictures.jsonl
prompt:
  template: "{{ question }} Answer briefly."
sampling:
  max_tokens: 32
