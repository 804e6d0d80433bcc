"""The random-matrix risk theory of Ilbert et al. (2024): predict the error, and explain it."""

from tandemfit.theory._estimated import RiskEstimate, estimate_curve, estimate_risk
from tandemfit.theory._expected import Optimum, expected_curve, expected_risk, optimal_penalties
from tandemfit.theory._paper import (
    TwoTaskTerms,
    from_paper,
    to_paper,
    two_task_optimum,
    two_task_terms,
)
from tandemfit.theory._planning import Plan, plan
from tandemfit.theory._records import Risk, RiskCurve
from tandemfit.theory._similarity import Similarity, task_similarity

__all__ = [
    "Optimum",
    "Plan",
    "Risk",
    "RiskCurve",
    "RiskEstimate",
    "Similarity",
    "TwoTaskTerms",
    "estimate_curve",
    "estimate_risk",
    "expected_curve",
    "expected_risk",
    "from_paper",
    "optimal_penalties",
    "plan",
    "task_similarity",
    "to_paper",
    "two_task_optimum",
    "two_task_terms",
]
