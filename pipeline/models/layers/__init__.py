"""The parts that the shared decoder is made of. `parts` says what it needs of them."""
