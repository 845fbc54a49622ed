# The job's model and prompt describe each picture. A text model then picks one of `classify.choices` from that.
defaults: [generate, _self_]
classify:
  _target_: stages.classify.Classify
  inputs: [decode]
  model: smollm2_360m
  prompt:
    template: |-
      Which of these is the picture about: {{ choices }}? Reply with that word alone.
      The picture: {{ generated_text }}
write: {inputs: [classify]}
