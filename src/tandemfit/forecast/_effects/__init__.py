"""What the calendar and the known columns do to series, learned from all of them together."""
