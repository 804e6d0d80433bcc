"""Rows and tasks that are wild, and the weights that keep them from setting the fit."""
