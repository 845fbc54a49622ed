# @package _global_
# Two clips of a moving shape, with two questions each.
defaults:
  - override /model: smolvlm2_256m
dataset:
  path: ${prefold.conf:}/dataset/media/clips.jsonl
prompt:
  template: "{{ question }} Answer briefly."
media:
  max_frames: 4 # each frame costs as much as a picture
sampling:
  max_tokens: 32
