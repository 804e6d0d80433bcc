"""Mixed models for inference: lme4's formulas, by exact REML or maximum likelihood."""
