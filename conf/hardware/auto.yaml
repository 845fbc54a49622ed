# Replaced by the group of the best hardware that is present: metal or cuda, and else cpu.
backend: auto
