"""The random-matrix risk theory of Ilbert et al. (2024): predict the error, and explain it."""

from tandemfit.theory._expected import Optimum, expected_curve, expected_risk, optimal_penalties
from tandemfit.theory._paper import (
    TwoTaskTerms,
    from_paper,
    to_paper,
    two_task_optimum,
    two_task_terms,
)
from tandemfit.theory._records import Risk, RiskCurve

__all__ = [
    "Optimum",
    "Risk",
    "RiskCurve",
    "TwoTaskTerms",
    "expected_curve",
    "expected_risk",
    "from_paper",
    "optimal_penalties",
    "to_paper",
    "two_task_optimum",
    "two_task_terms",
]
