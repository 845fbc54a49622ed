# @package _global_
# What makes timings comparable: every job runs afresh, and every row generates `sampling.max_tokens` tokens.
sampling:
  ignore_eos: true
  stop: null
  max_tokens: 32
output:
  overwrite: true
