"""Columns, labels, encoding and calendars: frames to float arrays and task codes, and back."""
