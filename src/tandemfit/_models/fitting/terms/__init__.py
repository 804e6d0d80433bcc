"""Random intercepts, curves and trees, for every family."""
