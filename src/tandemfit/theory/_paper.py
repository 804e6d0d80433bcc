"""The paper's own terms: its penalties λ and γ, and its closed forms for two tasks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tandemfit._errors import TandemfitError
from tandemfit._text import Table
from tandemfit.theory._expected import Optimum, risk_at
from tandemfit.theory._records import Printable
from tandemfit.theory._risk.design import as_design, as_floats, as_number, as_whole
from tandemfit.theory._risk.spectra import spectra_of
from tandemfit.theory._risk.two_tasks import two_task_penalties, two_task_weights


def to_paper(
    alpha_shared: ArrayLike, alpha_task: ArrayLike, n_tasks: int, n_features: int
) -> tuple[Any, Any]:
    """The paper's (λ, γ) = (Td / alpha_shared, Td / alpha_task), as numbers or arrays."""
    size = as_whole(n_tasks, "n_tasks") * as_whole(n_features, "n_features")
    return _over(size, alpha_shared, "alpha_shared"), _over(size, alpha_task, "alpha_task")


def from_paper(lam: ArrayLike, gamma: ArrayLike, n_tasks: int, n_features: int) -> tuple[Any, Any]:
    """(alpha_shared, alpha_task) = (Td / λ, Td / γ). The paper's W_t is √(Td) times ``coef``."""
    size = as_whole(n_tasks, "n_tasks") * as_whole(n_features, "n_features")
    return _over(size, lam, "lam"), _over(size, gamma, "gamma")


def _over(size: int, value: ArrayLike, name: str) -> Any:
    with np.errstate(divide="ignore"):
        result = size / np.abs(as_floats(value, name, low=0, infinite=True))
    return result if result.ndim else float(result)


@dataclass(frozen=True, repr=False)
class TwoTaskTerms(Printable):
    """Mean test risk = D_IL (‖B_1‖² + ‖B_2‖²) + C_MTL ⟨B_1, B_2⟩ + N_NT σ²."""

    independent: float
    """D_IL: what each task fails to learn of its own coefficients."""
    multi_task: float
    """C_MTL, never positive: what tasks that point the same way save each other."""
    negative_transfer: float
    """N_NT, at least 1: the factor on the noise."""

    def table(self) -> Table:
        return Table(
            {
                "term": list(vars(self)),
                "symbol": ["D_IL", "C_MTL", "N_NT"],
                "value": list(vars(self).values()),
                "multiplies": ["|B1|^2 + |B2|^2", "<B1, B2>", "noise_var"],
            }
        )


def two_task_terms(
    n_samples: float, n_features: int, alpha_shared: float, alpha_task: float
) -> TwoTaskTerms:
    """The terms of the test risk of two tasks with identity covariance and ``n_samples`` each."""
    return TwoTaskTerms(
        *two_task_weights(
            as_number(n_samples, "n_samples", low=1),
            as_whole(n_features, "n_features"),
            as_number(alpha_shared, "alpha_shared", low=0, infinite=True),
            as_number(alpha_task, "alpha_task", low=0, infinite=True),
        )
    )


def two_task_optimum(coef: ArrayLike, n_samples: float, noise_var: float) -> Optimum:
    """The closed-form best penalties for two tasks with identity covariance and equal sizes.

    In the paper's terms λ* = ⟨W_1, W_2⟩ / (dσ²) and γ* = ‖W_1 − W_2‖² / (2dσ²); tasks that point
    apart get λ* = 0. Only the risk depends on ``n_samples``. ``coef`` is (2, d) or (2, q, d).
    """
    noise = as_number(noise_var, "noise_var", low=0)
    design = as_design(coef, as_number(n_samples, "n_samples", low=1), noise, None)
    if len(design.coef) != 2:
        raise TandemfitError(
            f"The closed form needs two tasks, and coef has {len(design.coef)}."
            " Use optimal_penalties."
        )
    shared, task = two_task_penalties(design.coef, noise)
    return Optimum(shared, task, risk_at(spectra_of(design), design, shared, np.full(2, task)))
