"""The ways to run a job: the command line, the Python API and sweeps."""
