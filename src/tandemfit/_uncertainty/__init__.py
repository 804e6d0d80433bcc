"""How wrong a fit may be: out-of-sample errors, intervals and standard errors."""
