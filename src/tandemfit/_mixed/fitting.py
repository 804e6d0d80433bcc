"""From a sample to a fitted model: build the designs, minimise, and return to the user's units."""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from tandemfit._columns.labels import Labels
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._errors import TandemfitError, notify
from tandemfit._limits import MAX_COVARIANCES, require_at_most
from tandemfit._mixed.basis import Basis
from tandemfit._mixed.estimates import Estimate, fit_gaussian, fit_laplace
from tandemfit._mixed.fitted import FittedMixed, FixedEffects, Grouping, Reference, Settings
from tandemfit._mixed.formula import Formula, Term, term_name
from tandemfit._mixed.random_design import RandomDesign, Span
from tandemfit._mixed.sample import Sample
from tandemfit._text import counted, listing, quoted

_META_ANALYSIS = (
    "Known sampling variances, as in a meta-analysis, are not supported: weights are relative, and "
    "the noise is always estimated. Leaving the term out would be another model; use a package for "
    "meta-analysis, such as R's metafor."
)
_FEW_TRIALS = 5
_WORTH_THREADS = 3e10
"""With fewer multiplications than this in the dense algebra, BLAS's threads only wait."""


@dataclass(frozen=True)
class _Varying:
    """The random terms of one grouping, with each block's columns made orthonormal."""

    variables: Term
    labels: Labels
    codes: Ints
    blocks: list[tuple[Term, ...]]
    names: list[list[str]]
    z: Floats
    change: Floats
    """(w, w) from effects of z's columns to those of the user's."""

    @property
    def slices(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate(map(len, self.names), initial=0))]


def fit_mixed(formula: Formula, settings: Settings, sample: Sample) -> FittedMixed:
    if formula.residual and settings.family != "gaussian":
        raise TandemfitError(
            f"{formula.residual.kind}() is for Gaussian models. For other families, let a "
            "subject's rows share random effects, as in (time | subject)."
        )
    if settings.family == "ordinal" and () not in formula.fixed:
        raise TandemfitError("An ordinal model's thresholds are its intercept. Keep the 1.")
    with one_blas_thread():
        x = sample.encoder.matrix(formula.fixed, sample.values, len(sample))
        basis, varying = Basis.of(x), _varying(formula, settings, sample)
    names = np.array(sample.encoder.flat_names(formula.fixed), object)
    if not 0 < len(basis.change) < len(sample):
        raise TandemfitError(
            f"{counted(len(sample), 'row')} cannot give {counted(len(names), 'fixed effect')} and "
            "their errors. Use fewer terms, or terms that vary."
        )
    ordered = sorted(varying, key=lambda own: -len(own.labels) * len(own.change))
    design = RandomDesign.of(
        [own.codes for own in ordered],
        [len(own.change) for own in ordered],
        np.column_stack([np.empty((len(sample), 0)), *(own.z for own in ordered)]),
    )
    slices = [
        slice(span.columns.start + block.start, span.columns.start + block.stop)
        for own, span in zip(ordered, design.spans, strict=True)
        for block in own.slices
    ]
    fit = fit_gaussian if settings.family == "gaussian" else fit_laplace
    dense = (design.pattern.size - design.pattern.head) ** 3 + len(sample) * len(names) ** 2
    try:
        with nullcontext() if dense > _WORTH_THREADS else one_blas_thread():
            estimate = fit(design, slices, basis.applied(x), sample, settings)
    except np.linalg.LinAlgError:
        fix = (
            "Look for an offset that is not on the scale of the link, or for terms that reproduce "
            "the response exactly."
        )
        if formula.residual and formula.residual.kind == "us":
            fix = "us() needs more subjects with all their visits than there are visits. Use ar1()."
        raise TandemfitError(f"The likelihood cannot be computed for these data. {fix}") from None

    change = basis.change
    spans = {own.variables: span for own, span in zip(ordered, design.spans, strict=True)}
    groupings = [_grouping(own, spans[own.variables], estimate) for own in varying]
    zeros = [note for own in varying for note in _zeros(own, spans[own.variables], estimate)]
    notes = [*sample.notes, *zeros]
    if settings.family == "negative_binomial" and not estimate.family.alpha:
        notes.append("The counts vary no more than Poisson counts, so this is the Poisson model.")
    trials = sample.weight @ sample.count
    sparse = (
        settings.family in ("binomial", "ordinal") and trials < _FEW_TRIALS * design.pattern.size
    )
    if sparse and settings.quadrature == design.z.shape[1] == 1:
        notes.append(
            "With so few trials a level, Laplace's approximation can be far off. Check it with "
            "quadrature=15 (--quadrature in commands)."
        )
    if not basis.kept.all():
        notes.append(
            f"Redundant, and left out: {listing(names[~basis.kept], 8)}. A redundant column is "
            "zero or a combination of the columns before it, which carry its effect."
        )
    cautions = _cautions(estimate, change, names[basis.kept])
    for caution in cautions:
        notify(caution)
    # REML integrates over the coefficients, so it depends on their units.
    jacobian = settings.restricted * np.log(np.abs(change.diagonal())).sum()
    return FittedMixed(
        *(settings, formula, estimate.family, sample.encoder, sample.inputs, sample.response),
        *(_fixed(basis, estimate, len(sample)), groupings, estimate.residual),
        overdispersion=estimate.overdispersion,
        noise_var=estimate.noise_var,
        log_likelihood=float(estimate.log_likelihood + jacobian),
        maximum_likelihood=estimate.maximum_likelihood,
        n_rows=len(sample),
        singular=bool(zeros),
        cautions=cautions,
        notes=notes,
    )


def _fixed(basis: Basis, estimate: Estimate, n_rows: int) -> FixedEffects:
    """An ordinal model's thresholds are those that sum to zero, less the intercept."""
    thresholds, p = np.array(estimate.family.thresholds), len(basis.change)
    count, change = len(thresholds), basis.change
    if count:
        change = np.vstack([np.repeat(-change[:1], count, axis=0), change[1:]])
    whole = np.hstack([change, np.eye(len(change), count)])

    def moved(covariance: Floats) -> Floats:
        if covariance.shape[-1] == p:
            return change @ covariance @ change.T
        return whole @ covariance @ whole.T

    reference = None
    if own := estimate.reference:
        gaps = estimate.covariance[p:, p:]
        covariance, shrunk = (moved(block_diag(c, gaps)) for c in (own.covariance, own.shrunk))
        reference = Reference(covariance, moved(own.shifts), own.noise_df, shrunk)
    return FixedEffects(
        *(basis.kept, basis.aliases, whole @ np.append(estimate.coef, thresholds)),
        *(moved(estimate.covariance), moved(estimate.uncorrected), change @ change.T / n_rows),
        reference,
        count,
    )


def _varying(formula: Formula, settings: Settings, sample: Sample) -> list[_Varying]:
    """One for each grouping, in the formula's order."""
    gathered: dict[frozenset[object], tuple[Term, list[tuple[Term, ...]]]] = {}
    for term in formula.random:
        blocks = gathered.setdefault(frozenset(term.grouping), (term.grouping, []))[1]
        blocks += [term.terms] * (term.terms not in blocks)
    result, n, count = [], len(sample), 0
    for variables, blocks in gathered.values():
        labels, codes = sample.groupings[variables]
        group = quoted(term_name(variables))
        if len(labels) < 2:
            raise TandemfitError(f"{group} has one level, and a variance needs at least two.")
        if len(labels) == n and settings.family == "gaussian":
            fix = "Leave it out of the formula." if settings.weights is None else _META_ANALYSIS
            raise TandemfitError(
                f"{group} has a level for every row, so its effects cannot be told from the noise. "
                f"{fix}"
            )
        names = list(map(sample.encoder.flat_names, blocks))
        count += sum(len(own) * (len(own) + 1) // 2 for own in names)
        require_at_most(
            count, MAX_COVARIANCES, "variances and correlations", "Let fewer terms vary."
        )
        width = sum(map(len, names))
        own = _Varying(variables, labels, codes, blocks, names, np.empty((n, width)), np.eye(width))
        for terms, columns, block in zip(blocks, names, own.slices, strict=True):
            basis = Basis.of(z := sample.encoder.matrix(terms, sample.values, n))
            if not basis.kept.all():
                raise TandemfitError(
                    f"Among the effects that vary by {group}, "
                    f"{quoted(columns[basis.kept.argmin()])} is zero or a combination of the "
                    "others. Leave it out of the brackets."
                )
            own.z[:, block], own.change[block, block] = basis.applied(z), basis.change
        result.append(own)
    if settings.quadrature > 1 and count != 1:
        raise TandemfitError(
            "Quadrature is for a single random effect, as in (1 | group). Leave it out to use "
            "Laplace's approximation."
        )
    return result


def _grouping(own: _Varying, span: Span, estimate: Estimate) -> Grouping:
    place, root = span.columns, estimate.root
    std_devs = estimate.scale * root.std_devs[place]
    loading = own.change @ (root.axes[place, place] * std_devs)
    modes = span.by_level(estimate.modes)[..., 0]
    return Grouping(
        *(own.variables, own.blocks, own.labels, np.bincount(own.codes)),
        loading=loading,
        parts=std_devs**2,
        effects=modes @ loading.T,
        errors=np.sqrt(span.variances(estimate.inverse, loading)),
    )


def _zeros(own: _Varying, span: Span, estimate: Estimate) -> list[str]:
    """A sentence for each block whose covariance is singular."""
    notes, group = [], quoted(term_name(own.variables))
    for names, block in zip(own.names, own.slices, strict=True):
        rank = int(np.count_nonzero(estimate.root.std_devs[span.columns][block]))
        if not rank:
            notes.append(
                f"Singular fit: the variance of {listing(names)} by {group} is estimated at zero. "
                "Its levels differ no more than chance would make them."
            )
        elif rank < len(names):
            notes.append(
                f"Singular fit: the covariance of the random effects {listing(names)} by {group} "
                f"has rank {rank}, so some are perfectly correlated. The fit stands, but the data "
                "do not call for so many."
            )
    return notes


def _cautions(estimate: Estimate, change: Floats, names: NDArray[Any]) -> list[str]:
    sizes = np.abs(change @ estimate.unbounded).sum(axis=1) / np.linalg.norm(change, axis=1)
    if (sizes > 1e-3).any():
        return [
            f"There is no finite estimate of {listing(names[sizes > 1e-3])}: the terms predict "
            "some rows perfectly, as when a level has no events. Their errors and tests mean "
            "nothing; compare the models with and without them instead."
        ]
    cautions = []
    if not estimate.converged:
        cautions.append(
            "The search stopped short of the maximum likelihood, so the figures are approximate. "
            "Fewer random effects usually help."
        )
    if not estimate.identified:
        cautions.append(
            "The data cannot tell some of the variances apart, so other values fit as well as "
            "those shown. Look for a grouping that repeats another or is also a fixed effect, "
            "for a slope that does not vary within levels, and for two visits that no subject has "
            "both of."
        )
    return cautions
