"""Yes/no answers, classes and counts, as reweighted Gaussian rows."""
