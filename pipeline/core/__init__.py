"""What every other package builds on: the options, a step's data, the machine and file systems."""
