"""The mathematics of the risk theory, on arrays."""
