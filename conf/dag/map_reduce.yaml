# @package _global_
# Asks the job's prompt of each piece of a long text, and then combines the answers.
dag:
  load: {_target_: stages.load.Load}
  split: {_target_: stages.split.Split, inputs: [load]}
  map: {_target_: stages.decode.Decode, inputs: [split]}
  pieces: {_target_: stages.gather.Gather, inputs: [map]}
  combine: {_target_: stages.combine.Combine, inputs: [pieces], prefix: ""}
  write: {_target_: stages.write.Write, inputs: [combine]}
prefix_match:
  window_size: 4MiB # pieces are not sorted across texts, so a large window would only take memory
