"""The layout of the task models in a model file."""
