"""Frames of series: calendars, grids and gaps, in and out."""
