# @package _global_
# The rows of a search index: one for each piece of a long text, with its offsets and its embedding.
dag:
  load: {_target_: stages.load.Load}
  split: {_target_: stages.split.Split, inputs: [load]}
  embed: {_target_: stages.embed.EmbedDocuments, inputs: [split], prefix: ""}
  write: {_target_: stages.write.Write, inputs: [embed]}
prefix_match:
  window_size: 4MiB # pieces are not sorted across texts, so a large window would only take memory
sampling:
  stop: null # that of a dataset's preset, since nothing is generated
