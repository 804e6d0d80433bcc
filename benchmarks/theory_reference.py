"""The paper's formulas as printed, on dense matrices: slow references for tests and benchmarks."""

import numpy as np
from scipy.linalg import lapack


def prior_matrix(alpha_shared, alpha_task):
    """The paper's D_γ + λ11ᵀ, over Td: (T, T)."""
    return np.diag(1 / np.asarray(alpha_task, float)) + 1 / alpha_shared


def dense_risk(coef, n_samples, noise_var, alpha_shared, alpha_task, covariance, tolerance=1e-12):
    """Lemma 1 and Theorems 1 and 2 by plain iteration on Td × Td matrices.

    `coef` is (T, d) or (T, q, d), `covariance` (T, d, d) and the other arrays (T,). Returns the
    (T,) training risk, signal term and noise term, and the number of iterations.
    """
    n_tasks, d, _ = covariance.shape
    precision = np.kron(np.linalg.inv(prior_matrix(alpha_shared, alpha_task)), np.eye(d))
    delta, iterations = np.zeros(n_tasks), 0
    tasks = np.arange(n_tasks)
    while True:
        gram = (n_samples / (1 + delta))[:, None, None] * covariance
        matrix = precision.copy()
        matrix.reshape(n_tasks, d, n_tasks, d)[tasks, :, tasks] += gram
        # Cholesky in place is the quickest dense inverse. It fills one triangle only.
        factor = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)[0]
        upper = lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T
        blocks = upper.reshape(n_tasks, d, n_tasks, d)[tasks, :, tasks]
        previous, delta = delta, np.sum(covariance * (blocks + np.triu(blocks, 1).mT), axis=(1, 2))
        iterations += 1
        if np.max(np.abs(delta - previous) / (1 + delta)) < tolerance:
            break

    resolvent = upper + np.triu(upper, 1).T
    truth = coef.reshape(n_tasks, -1, d).mT
    missed = truth - (resolvent @ (gram @ truth).reshape(n_tasks * d, -1)).reshape(truth.shape)
    bias = np.sum(missed * (covariance @ missed), axis=(1, 2))
    weighted = (covariance @ resolvent.reshape(n_tasks, d, -1)).reshape(n_tasks * d, -1)
    gamma = (weighted * weighted.T).reshape(n_tasks, d, n_tasks, d).sum(axis=(1, 3))
    system = np.eye(n_tasks) - gamma * n_samples / (1 + delta) ** 2
    signal, noise = np.linalg.solve(system, np.column_stack([bias, noise_var])).T
    return (signal + noise) / (1 + delta) ** 2, signal, noise, iterations


def simulated_risk(data, alpha_shared, alpha_task):
    """The (T,) training and test risks of the paper's N × N solution on one draw of features.

    The noise is averaged out exactly, and the test risk comes from the true covariance, so only
    the features' randomness is left.
    """
    n_tasks = len(data.coef)
    task, x = data.X[:, 0].astype(int), data.X[:, 1:]
    d = x.shape[1]
    coef = data.coef.reshape(n_tasks, -1, d)
    prior = prior_matrix(alpha_shared, np.full(n_tasks, alpha_task))
    resolvent = np.linalg.inv(np.eye(len(x)) + (x @ x.T) * prior[np.ix_(task, task)])
    residual = resolvent @ np.einsum("nd,nqd->nq", x, coef[task])
    noise = data.noise_var[task]
    train = np.bincount(task, np.sum(residual**2, axis=1) + resolvent**2 @ noise) / data.n_samples

    covariance = np.eye(d) if data.covariance is None else data.covariance
    test = data.noise_var.copy()
    for t, sigma in enumerate(np.broadcast_to(covariance, (n_tasks, d, d))):
        loaded = x.T * prior[t, task]
        missed = coef[t].T - loaded @ residual
        errors = np.hstack([missed, loaded @ resolvent * np.sqrt(noise)])
        test[t] += np.sum(errors * (sigma @ errors))
    return train, test


def true_test_risk(data, coef, intercept=0.0):
    """The (T,) test risk of fitted coefficients on a simulated population."""
    n_tasks, d = len(data.coef), data.coef.shape[-1]
    missed = (coef - data.coef).reshape(n_tasks, -1, d)
    weighted = missed if data.covariance is None else missed @ data.covariance
    offset = np.broadcast_to(intercept, data.coef.shape[:-1]).reshape(n_tasks, -1)
    return np.sum(weighted * missed, axis=(1, 2)) + np.sum(offset**2, axis=1) + data.noise_var


def random_covariances(n_tasks, d, seed=0):
    """(T, d, d) with unrelated eigenvectors and eigenvalues from 0.25 to 2.5."""
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.standard_normal((n_tasks, d, d))).Q
    return axes * np.geomspace(0.25, 2.5, d) @ axes.mT


def correlated(d, correlation=0.9):
    """(d, d) with the same correlation between any two features."""
    return (1 - correlation) * np.eye(d) + correlation


def true_similarity(data):
    """(T, T) the signal B_tᵀΣB_v of a simulated population, and its correlations."""
    weighted = data.coef if data.covariance is None else data.coef @ data.covariance
    signal = weighted.reshape(len(weighted), -1) @ data.coef.reshape(len(weighted), -1).T
    return signal, signal / np.sqrt(np.outer(signal.diagonal(), signal.diagonal()))
