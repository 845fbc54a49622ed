# @package _global_
# Three synthesised sentences, one of them in German. The column `spoken` has their words.
defaults:
  - override /model: whisper_base
dataset:
  path: ${prefold.conf:}/dataset/media/speech.jsonl
