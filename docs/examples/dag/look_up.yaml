load: {_target_: stages.load.Load}
split: {_target_: stages.split.Split, inputs: [load]}
match:
  _target_: stages.rerank.Rerank
  inputs: [split]
  model: ms_marco_minilm_l6
  rerank: {query: question, document: piece_text}
map:
  _target_: stages.decode.Decode
  inputs: [match]
  when: match_relevance > 0
  prompt: {template: "{{ text }}\n\nQuestion: {{ question }}"}
  sampling: {max_tokens: 32}
pieces: {_target_: stages.gather.Gather, inputs: [map]}
combine: {_target_: stages.combine.Combine, inputs: [pieces], prefix: ""}
write: {_target_: stages.write.Write, inputs: [combine]}
