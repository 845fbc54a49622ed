"""`executor=ray`. The driver reads, sorts and writes; workers with an engine each run the stages between."""
