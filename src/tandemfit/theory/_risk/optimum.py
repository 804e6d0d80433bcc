"""The penalties that minimise the mean test risk when the truth is known."""

import numpy as np
from scipy import optimize

from tandemfit._engine.arrays import Floats
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._errors import notify
from tandemfit.theory._risk.design import Design
from tandemfit.theory._risk.equivalent import Equivalent, fixed_point, noiseless_fit, risk_terms
from tandemfit.theory._risk.spectra import Spectra

# Penalties are searched within this factor of a typical gram eigenvalue; beyond it they act as
# zero or infinite.
_RANGE = 1e7
_ITERATIONS = 500


def risk_and_gradient(
    spectra: Spectra, design: Design, state: Equivalent, alpha_shared: float, alpha_task: Floats
) -> tuple[float, float, Floats]:
    """The mean test risk, and its derivatives in log alpha_shared and (T,) log alpha_task.

    Adjoint method: the cost is that of one more Newton step, whatever the number of tasks. With
    λ = (I − DΓ)⁻¹ 1/T and u = D test held fixed, the risk varies like

        λᵀ bias + λᵀ Γ u + (Γλ)ᵀ D test + νᵀ (tr(Σ P) − δ),

    where ν is chosen so that the derivative in m vanishes.
    """
    test = risk_terms(spectra, design, state).test
    feedback, root = state.feedback, state.shared_root
    w, mu, r, c = spectra.eigen, state.follow, state.own_variance, state.shared_variance
    m, k = state.effective[:, None], 1 / alpha_task[:, None]
    gain = feedback.gain[:, None]
    lam = gain * feedback.amplify(1 / (len(test) * gain))
    u = gain * test[:, None]

    inverse = spectra.inverse(root)
    by_lam, by_u = spectra.combine(lam * w * mu**2), spectra.combine(u * w * mu**2)
    around_lam = spectra.product(inverse, by_lam, inverse)
    around_u = spectra.product(inverse, by_u, inverse)
    cross = spectra.product(around_lam, by_u, inverse)
    shared, deviation = noiseless_fit(spectra, design, state)
    response = spectra.solve_shared(root, -2 * (lam * w * mu**2)[:, :, None] * deviation)

    def through_shared(weights: Floats) -> Floats:
        """The derivative in S of Σ weights · c."""
        return -spectra.product(inverse, spectra.combine(weights), inverse)

    # Derivatives in μ, in r, in S, and in g = m w μ, the task's part of S and of its right side.
    in_mu = (2 * w * mu) * (
        lam * (np.vecdot(deviation, deviation) + 2 * u * w * r * c + spectra.project(around_u))
        + u * spectra.project(around_lam)
    )
    in_r = 2 * lam * u * w**2 * (r + mu**2 * c)
    in_s = through_shared(2 * lam * u * w**2 * r * mu**2) - 2 * cross
    in_g = spectra.project(in_s) + np.vecdot(spectra.to_tasks(response), deviation)

    in_m = np.vecdot(w, mu**2 * (in_g - k * in_mu) - r**2 * in_r)
    in_m += feedback.apply(lam[:, 0]) * test * 2 * state.effective / design.count
    nu = -gain * feedback.amplify(in_m[:, None])
    by_nu = through_shared(nu * w * mu**2)
    in_mu += 2 * nu * w * mu * c
    in_r += nu * w
    in_g += spectra.project(by_nu)

    in_k = np.vecdot(mu**2, in_r - m * w * (in_mu + m * w * in_g))
    in_shared = spectra.trace(in_s + by_nu) - float(np.sum(response * shared))
    log_shared = 0.0 if np.isinf(alpha_shared) else alpha_shared * in_shared
    return float(test.mean()), log_shared, -in_k / alpha_task


@one_blas_thread()
def minimize_risk(
    spectra: Spectra,
    design: Design,
    alpha_shared: float | None,
    alpha_task: Floats | None,
    each_task: bool,
) -> tuple[float, Floats]:
    """Search for the penalties given as ``None``; ``each_task`` frees every task's own."""
    n_tasks = len(design.count)
    typical = float(np.mean(design.count[:, None] * spectra.eigen)) or 1.0
    bounds = (np.log(typical / _RANGE), np.log(typical * _RANGE))
    latest: Floats | None = None

    def penalties(point: Floats) -> tuple[float, Floats]:
        shared = float(np.exp(point[0])) if alpha_shared is None else alpha_shared
        return shared, np.full(n_tasks, np.exp(point[1:])) if alpha_task is None else alpha_task

    def objective(point: Floats) -> tuple[float, Floats]:
        nonlocal latest
        shared, task = penalties(point)
        task = task.clip(spectra.smallest_penalty)
        state = fixed_point(spectra, design.count, shared, task[:, None], latest)
        latest = state.inflation
        risk, in_shared, in_task = risk_and_gradient(spectra, design, state, shared, task)
        in_task = in_task if len(point) > 2 else in_task.sum(keepdims=True)
        gradient = np.r_[in_shared * (alpha_shared is None), in_task * (alpha_task is None)]
        # The logarithm makes the tolerances independent of the target's units.
        risk += np.finfo(float).tiny
        return float(np.log(risk)), gradient / risk

    def descend(start: Floats) -> optimize.OptimizeResult:
        return optimize.minimize(
            objective,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=[bounds] * len(start),
            options={"ftol": 1e-12, "gtol": 1e-8, "maxiter": _ITERATIONS},
        )

    # The risk is flat far from its optimum, so start from the truth's own variances, and from
    # the middle of the range in case those are extreme.
    starts = [np.log(_moment_penalties(design)).clip(*bounds), np.full(2, np.log(typical))]
    best = min(map(descend, starts), key=lambda result: result.fun)
    if each_task and alpha_task is None:
        # Leave the flat ends, where a task that wants a different penalty would not move.
        start = best.x.clip(np.log(typical / 100), np.log(typical * 100))
        freed = descend(np.r_[start[0], np.full(n_tasks, start[1])])
        best = min(best, freed, key=lambda result: result.fun)
    if best.nit >= _ITERATIONS:
        notify(
            f"The search stopped after {_ITERATIONS} steps; slightly better penalties may exist."
        )
    return penalties(best.x)


def _moment_penalties(design: Design) -> Floats:
    """Noise over the variance of a shared coefficient, and over that of a deviation."""
    _, d, _ = design.coef.shape
    centre = design.coef.mean(axis=0)
    spread = np.array([np.sum(centre**2), np.sum((design.coef - centre) ** 2) / len(design.count)])
    small = 1e-12 * (spread.sum() + design.noise.mean()) + 1e-150
    return d * (design.noise.mean() + small) / (spread + small)
