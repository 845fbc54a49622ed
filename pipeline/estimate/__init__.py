"""`estimate=true`: a whole job's time and memory, from a sample of its rows. docs/estimating.md has the method."""
