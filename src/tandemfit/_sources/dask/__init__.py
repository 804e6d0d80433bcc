"""Rows and statistics that lie on a Dask cluster."""
