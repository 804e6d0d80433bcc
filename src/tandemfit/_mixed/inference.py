"""The tables of a fitted model, and its comparison with another."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tandemfit._columns.labels import as_text
from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError, notify
from tandemfit._mixed.contrasts import Results, joint_df, mean_ratio, ratios, t_tests
from tandemfit._mixed.expressions import columns_read
from tandemfit._mixed.fitted import FittedMixed
from tandemfit._text import listing


def effects(model: FittedMixed, level: float) -> Results:
    found = t_tests(model.fixed, np.eye(len(names := model.names())), level)
    return {"term": names, **found, **ratios(found, bool(model.family.ratio))}


def variance_components(model: FittedMixed) -> Results:
    """For each grouping its variances, then its covariances; last, the noise."""
    rows: list[list[Any]] = []
    for grouping in model.groupings:
        own = list(_components(grouping.name, grouping.covariance, model.block_names(grouping)))
        own[0][-1] = grouping.mean_variance / model.total_variance
        rows += own
    residual, term = model.residual, model.formula.residual
    if residual and residual.visits and not residual.step:
        visits = [f"{term and term.time.name}[{as_text(v)}]" for v in residual.visits.ordered]
        rows += _components("Residual", residual.covariance, [visits])
    elif residual:
        variance, _, lagged = _components("Residual", residual.covariance, [[None, "lag 1"]])
        rows += [variance, lagged]
    elif model.is_gaussian:
        rows += _components("Residual", np.array([[model.noise_var]]), [[None]])
    columns = "group", "term", "other", "variance", "std_dev", "correlation", "icc"
    return {name: [row[place] for row in rows] for place, name in enumerate(columns)}


def _components(
    group: str, covariance: Floats, blocks: Iterable[Sequence[str | None]]
) -> Iterator[list[Any]]:
    std_dev, start, pairs, nan = np.sqrt(covariance.diagonal()), 0, [], np.nan
    for names in blocks:
        own = list(enumerate(names, start))
        yield from ([group, name, None, covariance[i, i], std_dev[i], nan, nan] for i, name in own)
        for (i, one), (j, other) in combinations(own, 2):
            size = std_dev[i] * std_dev[j]
            correlation = np.clip(covariance[i, j] / size, -1, 1) if size else nan
            pairs.append([group, one, other, covariance[i, j], nan, correlation, nan])
        start += len(names)
    yield from pairs


def level_effects(model: FittedMixed) -> Results:
    names = "column", "level", "term", "estimate", "std_error", "rows"
    table: dict[str, list[Any]] = {name: [] for name in names}
    for grouping in model.groupings:
        terms = [name for block in model.block_names(grouping) for name in block]
        for place, term in enumerate(terms):
            own = grouping.labels.values, grouping.effects[:, place], grouping.errors[:, place]
            levels, estimates, errors, rows = (each.tolist() for each in (*own, grouping.rows))
            same = [grouping.name] * len(rows), levels, [term] * len(rows)
            for name, values in zip(names, (*same, estimates, errors, rows), strict=True):
                table[name] += values
    return table


def compare(larger: FittedMixed, smaller: FittedMixed) -> Results:
    """The likelihood-ratio test, by maximum likelihood whatever the models were fitted by."""
    if larger.n_parameters < smaller.n_parameters:
        larger, smaller = smaller, larger
    _require_comparable(larger, smaller)
    small, large = smaller.maximum_likelihood(), larger.maximum_likelihood()
    if small is None or large is None:
        raise TandemfitError(
            "Without REML the likelihood shows no maximum, as when the rows are too few, so the "
            "models cannot be compared. Test their terms with anova, or use fewer variances."
        )
    df, statistic = larger.n_parameters - smaller.n_parameters, 2 * (large - small)
    extra = _columns(smaller) - _columns(larger)
    if extra or statistic < -1e-3:
        reason = f"only it uses {listing(sorted(extra))}" if extra else "it fits better"
        notify(
            f"The smaller model may not be a special case of the larger: {reason}. If it is not, "
            "the p-value means nothing; compare their AIC."
        )
    statistic = max(statistic, 0.0)
    return {
        **{"statistic": [statistic], "df": [df], "p_value": [_p_value(larger, smaller, statistic)]},
        **{"log_likelihood": [large], "log_likelihood_smaller": [small]},
        "aic": [2 * (larger.n_parameters - large)],
        "aic_smaller": [2 * (smaller.n_parameters - small)],
    }


def _p_value(larger: FittedMixed, smaller: FittedMixed, statistic: float) -> float:
    """Under a correction, a test of fixed effects gets the same allowances as Wald's test of them.

    The statistic is divided by the factor that overdispersion put on their variances. In a linear
    model of G groups it is G log(1 + qF / ν), which gives the F that it stands for.
    """
    from scipy import special

    fixed, names, kept = larger.fixed, larger.names(), set(smaller.names())
    count = larger.n_parameters - smaller.n_parameters
    rows = np.eye(len(names))[[name not in kept for name in names]]
    if larger.is_gaussian or fixed.reference is None:
        return float(special.chdtrc(count, statistic))
    if len(rows) != count:
        dispersion = larger.overdispersion.pearson if larger.overdispersion else 1
        return float(special.chdtrc(count, statistic / dispersion))
    df, shrinkage = joint_df(fixed.reference, rows)
    statistic /= mean_ratio(fixed.covariance, fixed.uncorrected, rows) * max(shrinkage, 1)
    return float(special.fdtrc(count, df, df / count * np.expm1(min(statistic / df, 700))))


def _require_comparable(larger: FittedMixed, smaller: FittedMixed) -> None:
    one, other = larger.settings, smaller.settings
    if larger.n_rows != smaller.n_rows:
        raise TandemfitError(
            f"The models were fitted to {larger.n_rows:,} and {smaller.n_rows:,} rows. Fit both to "
            "the rows that are complete for both."
        )
    if larger.response.digest != smaller.response.digest:
        raise TandemfitError(
            "The models have different responses or weights, so cannot be compared."
        )
    if (one.family, other.family) != (
        "negative_binomial",
        "poisson",
    ) and one.family != other.family:
        raise TandemfitError(f"A {other.family} model is not a special case of a {one.family} one.")
    if larger.groupings and smaller.groupings and one.quadrature != other.quadrature:
        raise TandemfitError("The models differ in their quadrature. Fit both with the same.")
    if larger.n_parameters == smaller.n_parameters:
        raise TandemfitError(
            f"Both models have {larger.n_parameters} parameters, so neither is a special case of "
            "the other. Compare the AIC of fits with reml=False."
        )


def _columns(model: FittedMixed) -> set[str]:
    formula = model.formula
    return set(columns_read(formula.variables() + formula.groupings()))
