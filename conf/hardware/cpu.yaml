# The defaults in pipeline/core/options.py are this group's.
backend: cpu
