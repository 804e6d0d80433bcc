"""A Gaussian model close to a subspace fit, whose posterior gives intervals and standard errors."""

from dataclasses import replace

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Factors, squared_norm
from tandemfit._engine.priors import Covariance
from tandemfit._engine.reduced import LARGEST_VARIANCE
from tandemfit._engine.solver import Solution, solve
from tandemfit._subspace.rule import SubspaceRule


def nearest_gaussian(
    factors: Factors, rule: SubspaceRule, coef: Floats, population: Floats
) -> Solution:
    """Coefficients normal about ``population``, with the covariance that the fit implies.

    That is θ's spread inside the subspace, the typical departure and the basis's own error in
    every direction, and the fitted departures of ``coef`` (T, 1 + p, q), outliers' included. Each
    task counts in units of its own noise, so a wild one has no more say than another.
    """
    family, basis, tasks = rule.family, rule.basis, rule.tasks(factors)
    noise, p = family.prior.own_noise(tasks), tasks.n_features
    scaled = (coef / rule.unit).mT.reshape(len(tasks), 1 + p)
    gaps = (scaled - tasks.each((population / rule.unit).T)) / np.sqrt(noise)[:, None]
    theta = gaps[:, 1:] @ basis
    gaps[:, 1:] -= theta @ basis.T
    matrix = gaps.T @ gaps / len(gaps)

    inside = theta.T @ theta / len(theta)
    # Fitted θ are shrunk, so they understate a spread that short tasks barely show.
    missing = np.mean(family.spread / family.prior.noise) - np.trace(inside) / max(len(inside), 1)
    inside += max(missing, 0) * np.eye(len(inside))
    basis_error = np.median(family.basis_variance(scaled[:, 1:] @ basis) / noise)
    everywhere = family.prior.slacks[family.prior.typical] + basis_error
    matrix[1:, 1:] += basis @ inside @ basis.T + everywhere * np.eye(p)
    matrix[0, 0] = max(matrix[0, 0], np.mean(rule.levels.variance / family.prior.noise))

    # Noiseless data would ask for more than the solver's factorisations can hold.
    largest = LARGEST_VARIANCE / factors.mean_square
    matrix *= largest / max(np.trace(matrix[1:, 1:]), largest)
    size = np.mean(squared_norm(population[1:].T / rule.unit[:, None]) / family.prior.noise)
    variance = np.clip((size + np.trace(matrix[1:, 1:])) / max(p, 1), 1 / largest, largest)
    solution = solve(factors, Covariance(matrix), float(1 / variance))
    shared = replace(solution.shared, noise=family.prior.noise * np.square(rule.unit))
    return recentred(replace(solution, shared=shared), population)


def recentred(solution: Solution, population: Floats) -> Solution:
    return replace(solution, shared=replace(solution.shared, coef=population))
