# @package _global_
# Reads a page as DocTags, in answer to "Convert this page to docling."
model:
  path: ibm-granite/granite-docling-258M
media:
  split_images: true # one tile is too coarse for print
sampling:
  skip_special_tokens: false # its tags are special tokens
  max_tokens: 4096
