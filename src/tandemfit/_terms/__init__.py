"""Random intercepts, shared curves and trees: their mathematics, on plain arrays."""
