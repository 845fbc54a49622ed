"""Arrow helpers that inputs, stages and results all use."""
