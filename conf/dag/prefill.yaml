# @package _global_
# Computes the prompts into cache.storage, for dag=decode.
dag:
  load: {_target_: stages.load.Load}
  tokenize: {_target_: stages.tokenize.Tokenize, inputs: [load]}
  prefix_match: {_target_: stages.prefix_match.PrefixMatch, inputs: [tokenize]}
  prefill: {_target_: stages.prefill.Prefill, inputs: [prefix_match]}
  publish: {_target_: stages.publish.Publish, inputs: [prefill]}
  write: {_target_: stages.write.Write, inputs: [publish]}
cache:
  write_policy: write_through
sampling:
  stop: null # that of a dataset's preset, since nothing is generated
