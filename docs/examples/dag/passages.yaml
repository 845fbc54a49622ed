load: {_target_: stages.load.Load}
split: {_target_: stages.split.Split, inputs: [load], split: {tokens: 48}}
topic:
  _target_: stages.classify.Classify
  inputs: [split]
  prompt: {template: "{{ text }}\n\nWhat is this passage about: {{ choices }}?", prefill: "It is about "}
  classify: {choices: [features, care, warranty]}
write: {_target_: stages.write.Write, inputs: [topic]}
