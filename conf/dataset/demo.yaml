# @package _global_
# Made-up support tickets, model-labelled with a team.
# The worked examples are the same in every prompt, so they are computed once.
dataset:
  path: ${prefold.conf:}/dataset/demo.csv
prompt:
  chat: false
  template: |-
    Support tickets, each with a short subject line that names the problem.

    Ticket: Hello, the blender I got on Friday smells of burning plastic whenever it runs for over a minute.
    Subject: Blender smells of burning plastic

    Ticket: I moved house last week and cannot find where to put in my new address before the next box goes out.
    Subject: Cannot change delivery address

    Ticket: You took 40 euros from my card this month although my plan costs 20. Please explain.
    Subject: Charged 40 euros instead of 20

    Ticket: {{ ticket }}
    Subject:
sampling:
  stop: ["\n"]
