"""Series as arrays: their sliding windows, seasons and bands."""
