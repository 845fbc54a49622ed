# The defaults in pipeline/options.py are this group's.
backend: cpu
