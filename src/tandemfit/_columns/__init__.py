"""A table's columns: their kinds, labels and roles, to float arrays and task codes, and back."""
