"""From the command line and `conf/` to checked options. Only this package sees Hydra."""
