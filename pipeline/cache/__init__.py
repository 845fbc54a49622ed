"""Which keys and values lie in which pages. No tensor is touched here."""
