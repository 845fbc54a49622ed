# The job's prompt gets a draft. A follow-up turn judges it, and only a draft that fails is written again.
defaults: [generate, _self_]
judge:
  _target_: stages.classify.Classify
  inputs: [decode]
  follows: decode
  prompt: {template: "Is that answer correct and complete? Reply Yes or No."}
  classify: {choices: ["Yes", "No"]}
revise:
  _target_: stages.decode.Decode
  inputs: [judge]
  follows: judge
  when: judge_choice == "No"
  prompt: {template: "Write a better answer."}
  sampling:
    max_tokens: ${sampling.max_tokens}
final:
  _target_: stages.coalesce.Coalesce
  inputs: [revise]
  columns: [revise_generated_text, generated_text]
write: {inputs: [final]}
