"""The scikit-learn classes: each validates its arguments, and wraps a fitted model."""
