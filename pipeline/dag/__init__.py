"""The stage protocol, the checks on a graph of stages, and its executor."""
