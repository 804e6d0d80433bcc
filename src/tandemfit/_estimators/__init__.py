"""Thin classes: validate, call the maths, keep the result."""
