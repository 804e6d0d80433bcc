"""The risk of shared ridge when the truth is known (Ilbert et al. 2024, Lemma 1, Theorems 1 and 2).

For many rows and features, a task's gram matrix acts in every formula like m_t Σ_t, where the
effective count m_t solves

    m_t = n_t / (1 + δ_t),    δ_t = tr(Σ_t P_tt),

and P is the solver's posterior covariance. In the eigenbasis of Σ_t, with eigenvalues w and prior
variance k = 1 / alpha_task, the solver's M_t is diag(μ) with μ = 1 / (1 + k m w), its R_t is
diag(k μ), and P_tv = [t = v] R_t + M_t S⁻¹ M_vᵀ. So every trace is a sum over (T, d) arrays, and
tasks meet only in the d × d matrix S.
"""

from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._errors import TandemfitError
from tandemfit.theory._risk.design import Design
from tandemfit.theory._risk.spectra import Spectra

MAX_NEWTON_STEPS = 100
_TOLERANCE = 1e-10
_CURVE_TOLERANCE = 1e-5
_LOOK_BACK = 8
_ROUNDING = 1e-6
"""Steps this small that have stopped shrinking are the rounding of an ill-conditioned S."""


@dataclass(frozen=True)
class Feedback:
    """Γ_tv = tr(Σ_t P_tv Σ_v P_vt), held as diag(own) + shared sharedᵀ, and D = n / (1 + δ)²."""

    own: Floats
    """(T,)."""
    shared: Floats
    """(T, r)."""
    gain: Floats
    """(T,) the diagonal of D."""
    copies: Floats
    """(T,) how many identical tasks each one stands for."""

    def apply(self, vector: Floats) -> Floats:
        """Γ vector."""
        return self.own * vector + self.shared @ (self.copies * vector @ self.shared)

    def amplify(self, errors: Floats) -> Floats:
        """(I − ΓD)⁻¹ errors for (T, k) errors, in the smaller of the T × T and r × r forms."""
        slack = 1 - self.own * self.gain
        if slack.min() <= 0:
            raise np.linalg.LinAlgError("I − ΓD is not positive definite")
        # With E = diag(slack) and this scale s, s E⁻¹ (I − ΓD) s⁻¹ = I − ZZᵀ is symmetric.
        scale = np.sqrt(self.copies * self.gain * slack)[:, None]
        z = self.shared * (scale / slack[:, None])
        right = errors * (scale / slack[:, None])
        solved: Floats
        if len(z) <= z.shape[1]:
            solved = _solve_complement(z @ z.T, right)
        else:
            solved = right + z @ _solve_complement(z.T @ z, z.T @ right)
        return solved / scale


@dataclass(frozen=True)
class Equivalent:
    """The solver's quantities with m_t Σ_t in the place of the gram matrices."""

    inflation: Floats
    """(T,) δ."""
    effective: Floats
    """(T,) m."""
    follow: Floats
    """(T, d) μ: how far a task follows the shared coefficients in each of its directions."""
    own_variance: Floats
    """(T, d) the eigenvalues of R_t."""
    shared_variance: Floats
    """(T, d) the diagonal of S⁻¹ in each task's eigenbasis."""
    shared_root: Floats
    """J with S⁻¹ = JJᵀ, in the form that the spectra use for d × d matrices."""
    feedback: Feedback


@dataclass(frozen=True)
class RiskTerms:
    """Mean squared errors per row, summed over targets. Each is (T,)."""

    train: Floats
    signal: Floats
    noise: Floats

    @property
    def test(self) -> Floats:
        return self.signal + self.noise


def fixed_point(
    spectra: Spectra,
    count: Floats,
    alpha_shared: float | Floats,
    alpha_task: Floats,
    start: Floats | None = None,
    tolerance: float = _TOLERANCE,
) -> Equivalent:
    """Solve δ = tr(Σ P) by Newton's method, or raise.

    ``count`` is (T,) and ``alpha_task`` (T, 1); a common covariance also takes penalties for each
    direction, (d,) and (T, d). The map is increasing and concave in δ, so the iteration descends
    to the solution from anywhere above it, such as the prior's value. A ``start`` from nearby
    penalties is quicker; if it lies too far below, the prior's value takes over.
    """
    alpha_shared = np.maximum(alpha_shared, spectra.smallest_penalty)
    alpha_task = np.maximum(alpha_task, spectra.smallest_penalty)
    variance = 1 / alpha_task
    w = spectra.eigen
    inflation = np.sum(w * (variance + 1 / alpha_shared), axis=1) if start is None else start
    previous = np.inf
    for _ in range(MAX_NEWTON_STEPS):
        try:
            state = _evaluate(spectra, count, alpha_shared, variance, inflation)
            posterior = state.own_variance + state.follow**2 * state.shared_variance
            step = state.feedback.amplify((np.vecdot(w, posterior) - inflation)[:, None])[:, 0]
        except np.linalg.LinAlgError:
            break
        size = np.max(np.abs(step) / (1 + inflation))
        if size <= tolerance or previous <= size <= _ROUNDING:
            # The last step is free, and its digits keep a curve's extrapolation from drifting.
            return replace(state, inflation=np.maximum(inflation + step, 0))
        inflation, previous = np.maximum(inflation + step, 0), size
    if start is not None:
        return fixed_point(spectra, count, alpha_shared, alpha_task)
    raise TandemfitError(
        "The risk's fixed point did not converge. This happens when the penalties are close to zero"
        " and the covariances nearly singular or badly scaled. Raise the penalties, or standardise"
        " the features."
    )


def _evaluate(
    spectra: Spectra, count: Floats, alpha_shared: Floats, variance: Floats, inflation: Floats
) -> Equivalent:
    w = spectra.eigen
    effective = count / (1 + inflation)
    follow = 1 / (1 + variance * effective[:, None] * w)
    own = variance * follow
    root = spectra.shared_root(effective, variance, alpha_shared)
    # M_t Σ_t M_t has eigenvalues w μ², and Γ's shared part is tr(that S⁻¹ that of v S⁻¹).
    shared, coupling = spectra.whiten(root, w * follow**2)
    feedback = Feedback(
        own=np.vecdot(w**2 * own, own + 2 * follow**2 * shared),
        shared=coupling,
        gain=effective**2 / count,
        copies=spectra.copies,
    )
    return Equivalent(inflation, effective, follow, own, shared, root, feedback)


def risk_terms(spectra: Spectra, design: Design, state: Equivalent) -> RiskTerms:
    """signal = (I − ΓD)⁻¹ bias, noise = (I − ΓD)⁻¹ σ² and train = test / (1 + δ)²."""
    _, deviation = noiseless_fit(spectra, design, state)
    bias = np.vecdot(spectra.eigen * state.follow**2, np.vecdot(deviation, deviation))
    signal, noise = state.feedback.amplify(np.column_stack([bias, design.noise])).clip(0).T
    return RiskTerms((signal + noise) / (1 + state.inflation) ** 2, signal, noise)


def noiseless_fit(spectra: Spectra, design: Design, state: Equivalent) -> tuple[Floats, Floats]:
    """B_0 (d, q) for the input C_t = m_t Σ_t B_t, and B_t − B_0 (T, d, q) in each eigenbasis.

    The fit misses B_t by M_t (B_t − B_0), a form that stays accurate as the penalties vanish.
    """
    pull = state.effective[:, None] * spectra.eigen * state.follow
    truth = spectra.to_tasks(design.coef)
    shared = spectra.solve_shared(state.shared_root, pull[:, :, None] * truth)
    return shared, truth - spectra.to_tasks(shared)


def _solve_complement(gram: Floats, right: Floats) -> Floats:
    """(I − gram)⁻¹ right. Cholesky fails exactly where the fixed point is unstable."""
    # NumPy alone: SciPy has a BLAS of its own, and the two thread pools spin against each other.
    matrix = np.eye(len(gram)) - gram
    np.linalg.cholesky(matrix)
    return np.linalg.solve(matrix, right)


@one_blas_thread()
def risk_path(
    spectra: Spectra, design: Design, alpha_shared: Floats, alpha_task: Floats
) -> list[RiskTerms]:
    """The risks at (P,) and (P, T) ascending penalties; each point starts from those before.

    The steps are many and small, so BLAS's own threads cost more than they give.
    """
    logs: list[Floats] = []
    path = []
    for shared, task in zip(alpha_shared, alpha_task, strict=True):
        start = np.expm1(_extrapolate(np.array(logs[-_LOOK_BACK:]))) if logs else None
        tolerance = _CURVE_TOLERANCE if logs else _TOLERANCE
        state = fixed_point(spectra, design.count, shared, task[:, None], start, tolerance)
        logs.append(np.log1p(state.inflation))
        path.append(risk_terms(spectra, design, state))
    return path


def _extrapolate(logs: Floats) -> Floats:
    """The next row of (P, T) values of log(1 + δ), by backward differences while they shrink.

    On an even grid of log-penalties this is often within the tolerance, so that a point costs one
    evaluation. On any other grid it is only a worse start.
    """
    guess, size = logs[-1].copy(), np.inf
    for order in range(1, len(logs)):
        term = np.diff(logs, order, axis=0)[-1]
        if np.abs(term).max() >= size:
            break
        guess += term
        size = np.abs(term).max()
    return guess.clip(0, logs[-1])
