defaults: [generate, _self_]
words: {_target_: my_stages.count_words, inputs: [decode]}
characters: {_target_: my_stages.Characters, inputs: [decode]}
write: {inputs: [words, characters]}
