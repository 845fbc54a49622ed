# Guesses that the answer goes on as an earlier part of the row did.
method: ngram
