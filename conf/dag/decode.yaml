# Answers the prompts that dag=prefill has put in cache.storage.
load: {_target_: stages.load.Load}
tokenize: {_target_: stages.tokenize.Tokenize, inputs: [load]}
prefix_match: {_target_: stages.prefix_match.PrefixMatch, inputs: [tokenize]}
restore: {_target_: stages.restore.Restore, inputs: [prefix_match]}
decode: {_target_: stages.decode.Decode, inputs: [restore]}
write: {_target_: stages.write.Write, inputs: [decode]}
