"""`make gpu-check`: tests and times Prefold on this machine's GPU, and writes one report.

`__main__` runs each part in a process of its own, up to a deadline. The parts write what they find to a `journal`, from
which the `report` is made. Only `devices` differs between a GPU and a rehearsal on a CPU.
"""
