# @package _global_
# Five samples of each row, and their most common answer. `dag.vote.pattern` picks the answer out of a longer text.
defaults: [generate@dag, _self_]
dag:
  vote: {_target_: stages.vote.Vote, inputs: [decode]}
  write: {inputs: [vote]}
sampling:
  n: 5
  temperature: 0.7
