# Guesses with the head for multi-token prediction that the checkpoint carries.
method: mtp
