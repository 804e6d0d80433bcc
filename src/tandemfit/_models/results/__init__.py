"""What a fitted model reports: its summary, coefficients and scores."""
