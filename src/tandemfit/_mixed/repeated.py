"""The deviance of a linear mixed model whose residuals are correlated within subjects.

A subject's rows have residual covariance σ²R(ψ), with R = LLᵀ. Multiplied by L⁻¹ they are rows of
the model in ``gaussian``, which gives the deviance, less log|R|, and its derivative in Σ. With P as
there, the derivative in R is each subject's block of P - ν Py yᵀP / rss.

An entry of R is one of a few distinct values, its *cell*: one for each pair of visits, or each lag.
Subjects with equally many rows are handled as one stack.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import scipy.sparse

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._families.likelihoods import logistic
from tandemfit._limits import require_memory
from tandemfit._mixed.chart import Root
from tandemfit._mixed.gaussian import GaussianDeviance, GaussianFit
from tandemfit._mixed.random_design import RandomDesign


class Structure(Protocol):
    @property
    def start(self) -> Floats:
        """(k,) ψ"""

    def values(self, psi: Floats) -> tuple[Floats, Floats]:
        """The (c,) cells' values, and their (k, c) derivatives."""


@dataclass(frozen=True)
class Unstructured:
    """R = BTTᵀBᵀ for a first guess BBᵀ, where ψ is T's lower triangle with its diagonal logged.

    T's first entry is 1, since σ² is free.
    """

    base: Floats

    @property
    def start(self) -> Floats:
        return np.zeros(len(self.base) * (len(self.base) + 1) // 2 - 1)

    def values(self, psi: Floats) -> tuple[Floats, Floats]:
        rows, columns = (index[1:] for index in np.tril_indices(len(self.base)))
        lower, stretch = np.eye(len(self.base)), np.where(rows == columns, np.exp(psi), 1)
        lower[rows, columns] = np.where(rows == columns, stretch, psi)
        root = self.base @ lower
        half = (stretch * self.base[:, rows]).T[:, :, None] * root[:, columns].T[:, None]
        return (root @ root.T).ravel(), (half + half.mT).reshape(len(psi), -1)


@dataclass(frozen=True)
class Autoregressive:
    """Residuals that are ``lag`` steps apart have correlation ρ^lag."""

    lags: Floats
    step: float
    start: Floats

    @property
    def whole(self) -> bool:
        """Only whole steps let ρ be negative."""
        return bool((self.lags % 1 == 0).all())

    def correlation(self, psi: Floats) -> tuple[float, float]:
        """ρ, and its derivative."""
        share, width = float(logistic(psi)[0]), 1 + self.whole
        return width * share - self.whole, width * share * (1 - share)

    def values(self, psi: Floats) -> tuple[Floats, Floats]:
        rho, slope = self.correlation(psi)
        powers = rho ** np.where(self.lags > 0, self.lags - 1, 0)
        return rho**self.lags, (slope * self.lags * powers)[None]


@dataclass(frozen=True)
class Stack:
    """The S subjects that have t rows each."""

    rows: Ints
    """(S, t) in the order of time."""
    cells: Ints
    """(U, t, t) for each distinct pattern of times."""
    pattern: Ints
    """(S,)"""


def stacked(
    kind: str, subject: Ints, time: Floats, residuals: Floats
) -> tuple[Structure, list[Stack]]:
    """``time`` is a visit's place, for us. ``residuals`` give the first guess."""
    order, sizes = np.lexsort((time, subject)), np.bincount(subject)
    require_memory(80 * float(sizes @ sizes), "the residuals' covariance", "Split long series.")
    starts = np.cumsum(sizes) - sizes
    rows = [order[starts[sizes == t, None] + np.arange(t)] for t in np.unique(sizes)]
    times, patterns = zip(
        *(np.unique(time[own], axis=0, return_inverse=True) for own in rows), strict=True
    )
    structure: Structure
    if kind == "us":
        structure, visits = _unstructured(subject, time.astype(np.intp), residuals), time.max() + 1
        cells = [(own[:, :, None] * visits + own[:, None]).astype(np.intp) for own in times]
    else:
        next_to = np.diff(subject[order]) == 0
        gaps = np.diff(time[order])[next_to]
        even = np.allclose(gaps / gaps.min(), np.round(gaps / gaps.min()), rtol=0, atol=1e-9)
        step = float(gaps.min() if even else np.median(gaps))
        lags = [(np.abs(own[:, :, None] - own[:, None]) / step).round(8) for own in times]
        distinct = np.unique(np.concatenate([own.ravel() for own in lags]))
        cells = [np.searchsorted(distinct, own) for own in lags]
        products = residuals[order][1:] * residuals[order][:-1]
        rho = np.clip(products[next_to].mean(), 0.1, 0.9) ** (step / np.median(gaps))
        start = np.log((even + rho) / (1 - rho))
        structure = Autoregressive(distinct, step, np.array([start]))
    return structure, [
        Stack(*own) for own in zip(rows, cells, map(np.ravel, patterns), strict=True)
    ]


def _unstructured(subject: Ints, visit: Ints, residuals: Floats) -> Unstructured:
    """The guess has each visit's own variance, and correlations shrunk so as to be possible."""
    wide = np.zeros((subject.max() + 1, visit.max() + 1))
    wide[subject, visit] = residuals
    products = wide.T @ wide
    products += np.diag(products.diagonal() / 20 + 1e-9)
    roots = np.sqrt(np.bincount(visit))
    return Unstructured(np.linalg.cholesky(products / roots / roots[:, None]))


@dataclass(frozen=True)
class RepeatedDeviance:
    design: RandomDesign
    """No grouping's level changes within a subject, so whitening keeps its pattern."""
    table: Floats
    """(n, p + 1) [X y]"""
    weight: Floats
    structure: Structure
    stacks: Sequence[Stack]
    reml: bool

    def __call__(self, psi: Floats, root: Root, near: "GaussianFit | None") -> "RepeatedFit":
        values, slopes = self.structure.values(psi)
        rows = np.hstack([self.table, self.design.z]) * np.sqrt(self.weight)[:, None]
        whiteners, log_weights = [], float(np.log(self.weight).sum())
        for stack in self.stacks:
            whitener = np.linalg.inv(np.linalg.cholesky(values[stack.cells]))[stack.pattern]
            rows[stack.rows] = whitener @ rows[stack.rows]
            log_weights += 2 * np.log(whitener.diagonal(axis1=1, axis2=2)).sum()
            whiteners.append(whitener)
        table, z = np.hsplit(rows, [self.table.shape[1]])
        design = replace(self.design, z=np.ascontiguousarray(z))
        products = table.T @ table, design.transpose @ table
        problem = GaussianDeviance(
            design, np.ones(len(z)), *products, len(z), log_weights, self.reml
        )
        fit = problem(np.zeros(0), root, None)

        rest = table @ fit.whitener - design.matrix @ design.apply(root.matrix, fit.scores)
        z = design.z @ root.matrix
        left = np.hstack([fit.inverse.times(design.index, z), rest * fit.counts])
        right, by_cell = np.hstack([z, rest]), np.zeros(len(values))
        for stack, whitener in zip(self.stacks, whiteners, strict=True):
            blocks = whitener.mT @ (whitener - left[stack.rows] @ (right[stack.rows].mT @ whitener))
            by_cell += np.bincount(stack.cells[stack.pattern].ravel(), blocks.ravel(), len(values))
        return RepeatedFit(
            **vars(fit),
            by_psi=slopes @ by_cell,
            slopes=slopes,
            stacks=self.stacks,
            whiteners=whiteners,
            rest=rest,
        )


@dataclass(frozen=True)
class RepeatedFit(GaussianFit):
    by_psi: Floats
    slopes: Floats
    stacks: Sequence[Stack]
    whiteners: Sequence[Floats]
    rest: Floats
    """(n, p + 1) V⁻¹[X y] of the whitened rows, itself whitened."""

    @property
    def by_coef(self) -> Floats:
        return self.by_psi

    def information(self, changes: Floats) -> Floats:
        """As for independent rows, with a column dR Py of F for each entry of ψ."""
        design, root = self.problem.design, self.root
        by_psi = np.empty((len(self.rest), len(self.by_psi)))
        for stack, whitener in zip(self.stacks, self.whiteners, strict=True):
            cells, size = stack.cells[stack.pattern], stack.rows.size
            weights = np.broadcast_to(self.rest[stack.rows, -1][:, None] @ whitener, cells.shape)
            parts = weights.ravel(), cells.ravel(), np.arange(size + 1) * cells.shape[1]
            by_cell = scipy.sparse.csr_array(parts, shape=(size, self.slopes.shape[1]))
            by_psi[stack.rows] = whitener @ (by_cell @ self.slopes.T).reshape(*stack.rows.shape, -1)
        variates = design.variates(changes, design.apply(root.inverse.T, self.scores[:, -1:]))
        f = np.hstack([by_psi, design.matrix @ variates])
        crossed, explained = design.apply(root.matrix.T, design.transpose @ f), self.rest.T @ f
        square = f.T @ f - crossed.T @ self.factor.solve(crossed) - explained.T @ explained
        return self.problem.freedom * square
