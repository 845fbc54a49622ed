# @package _global_
dag:
  load: {_target_: stages.load.Load}
  tokenize: {_target_: stages.tokenize.Tokenize, inputs: [load]}
  prefix_match: {_target_: stages.prefix_match.PrefixMatch, inputs: [tokenize]}
  prefill: {_target_: stages.prefill.Prefill, inputs: [prefix_match]}
  rerank: {_target_: stages.rerank.Rerank, inputs: [prefill]}
  write: {_target_: stages.write.Write, inputs: [rerank]}
sampling:
  stop: null # that of a dataset's preset, since nothing is generated
