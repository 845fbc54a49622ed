# @package _global_
# The job's model labels every row. `cascade.model` labels again those whose probability is under `cascade.threshold`.
defaults:
  - _self_
  - override /model: smollm2_135m
cascade:
  model: smollm2_360m
  threshold: 0.8
dag:
  load: {_target_: stages.load.Load}
  small:
    _target_: stages.classify.Classify
    inputs: [load]
    classify: {method: exact} # the only one that gives a probability
  large:
    _target_: stages.classify.Classify
    inputs: [small]
    when: small_choice_probability < ${cascade.threshold}
    model:
      path: ${cascade.model}
  cascade: {_target_: stages.cascade.Cascade, inputs: [large]}
  write: {_target_: stages.write.Write, inputs: [cascade]}
sampling:
  stop: null # that of a dataset's preset, since nothing is generated
