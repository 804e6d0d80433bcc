"""A fitted model: a link and a sum of terms. It needs neither scikit-learn nor pandas."""
