"""Pure functions on arrays: no frames, no scikit-learn, no printing."""
