load:
  _target_: stages.load.Load
tokenize:
  _target_: stages.tokenize.Tokenize
  inputs: [load]
prefix_match:
  _target_: stages.prefix_match.PrefixMatch
  inputs: [tokenize]
prefill:
  _target_: stages.prefill.Prefill
  inputs: [prefix_match]
decode:
  _target_: stages.decode.Decode
  inputs: [prefill]
write:
  _target_: stages.write.Write
  inputs: [decode]
