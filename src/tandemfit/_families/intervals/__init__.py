"""From held-out rows to the bounds of new ones."""
