# @package _global_
hardware:
  instruction_set: plain
