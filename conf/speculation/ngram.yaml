# Drafts the tokens that followed the same n-gram earlier in the row.
method: ngram
