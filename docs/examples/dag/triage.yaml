load: {_target_: stages.load.Load}
mood:
  _target_: stages.classify.Classify
  inputs: [load]
  prompt: {template: "{{ text }}\n\nIs this review positive or negative?"}
  classify: {choices: [positive, negative]}
product:
  _target_: stages.decode.Decode
  inputs: [load]
  prompt: {template: "{{ text }}\n\nWhich object does this sentence mention?", prefill: "It mentions the "}
  sampling: {max_tokens: 8, stop: [".", ","]}
reply:
  _target_: stages.decode.Decode
  inputs: [mood, product]
  when: mood_choice == "negative"
  prompt: {template: "Tell a customer that we are sorry, and will replace the {{ product_generated_text }}."}
  sampling: {max_tokens: 40, stop: ["."]}
write: {_target_: stages.write.Write, inputs: [reply]}
