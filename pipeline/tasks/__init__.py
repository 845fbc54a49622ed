"""The questions that a model can be asked, and how the tokens of an answer become columns."""
