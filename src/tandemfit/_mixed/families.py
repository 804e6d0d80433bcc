"""The distribution of a row given its linear predictor η, and the words for each family.

A response y is a number, a share of ``trials``, a count, or a category's place from 0.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._families.likelihoods import logistic


@dataclass(frozen=True)
class MixedFamily:
    """The Gaussian, from which the others depart. Its noise is the model's to know."""

    title: ClassVar[str] = "Linear"
    scale: ClassVar[str] = ""
    """What the estimates are."""
    ratio: ClassVar[str] = ""
    """What the exponential of an effect is."""
    n_parameters: ClassVar[int] = 1
    """That are not among the effects."""

    alpha: float = 0.0
    thresholds: tuple[float, ...] = ()
    """Between ordered categories. They sum to zero, and the intercept moves them all."""

    def inverse_link(self, eta: Floats) -> Floats:
        return eta

    def slope(self, eta: Floats) -> Floats:
        """Of ``inverse_link``."""
        return np.ones_like(eta)

    def prediction(self, eta: Floats) -> Floats:
        return self.inverse_link(eta)

    def residual(self, y: Floats, eta: Floats) -> Floats:
        return y - self.inverse_link(eta)

    def variance(self, eta: Floats) -> Floats:
        """Of the residual of one trial."""
        return np.ones_like(eta)

    def information(self, eta: Floats) -> Floats:
        """What one trial tells of η."""
        return self.slope(eta) ** 2 / self.variance(eta)

    def cdf(self, y: Floats, eta: Floats, trials: Any) -> Floats:
        """The chance of at most y, which here counts the successes."""
        from scipy import special

        return special.ndtr(y - eta)


class Binomial(MixedFamily):
    title, scale, ratio, n_parameters = "Logistic", "log odds", "odds ratio", 0

    def inverse_link(self, eta: Floats) -> Floats:
        return logistic(eta)

    def slope(self, eta: Floats) -> Floats:
        return logistic(eta) * logistic(-eta)

    def variance(self, eta: Floats) -> Floats:
        return np.maximum(self.slope(eta), 1e-300)

    def cdf(self, y: Floats, eta: Floats, trials: Any) -> Floats:
        from scipy import special

        inside = special.betainc(np.maximum(trials - y, 1e-9), np.maximum(y + 1, 1), logistic(-eta))
        return np.where(y < 0, 0, np.where(y >= trials, 1, inside))


class _LogLink(MixedFamily):
    def inverse_link(self, eta: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return np.exp(eta)

    def slope(self, eta: Floats) -> Floats:
        return self.inverse_link(eta)


class Poisson(_LogLink):
    title, scale, ratio, n_parameters = "Poisson", "logarithms of rates", "rate ratio", 0

    def variance(self, eta: Floats) -> Floats:
        mean = self.inverse_link(eta)
        return np.maximum(mean * (1 + self.alpha * mean), 1e-300)

    def cdf(self, y: Floats, eta: Floats, trials: Any) -> Floats:
        from scipy import special

        mean, above = self.inverse_link(eta), np.maximum(y + 1, 1)
        if self.alpha:
            inside = special.betainc(1 / self.alpha, above, 1 / (1 + self.alpha * mean))
        else:
            inside = special.gammaincc(above, mean)
        return np.where(y < 0, 0, inside)


class NegativeBinomial(Poisson):
    """Counts with variance μ + αμ²."""

    title, n_parameters = "Negative binomial", 1


class Gamma(_LogLink):
    """Positive numbers with variance αμ²."""

    title, scale, ratio = "Gamma", "logarithms of means", "ratio of means"

    def variance(self, eta: Floats) -> Floats:
        return self.alpha * self.inverse_link(2 * eta)

    def cdf(self, y: Floats, eta: Floats, trials: Any) -> Floats:
        from scipy import special

        return special.gammainc(1 / self.alpha, y * self.inverse_link(-eta) / self.alpha)


class Ordinal(MixedFamily):
    """P(y ≤ j) = logistic(thresholdⱼ - η). Its means are those of η, the latent scale."""

    title, scale, ratio = "Cumulative logit", "log odds of a higher category", "odds ratio"
    n_parameters = 0

    def prediction(self, eta: Floats) -> Floats:
        """(n, J) each category's probability."""
        return np.diff(self.cdf(np.arange(-1.0, len(self.thresholds) + 1), eta[:, None], 1))

    def residual(self, y: Floats, eta: Floats) -> Floats:
        """The chance of a lower category than y, less that of a higher one."""
        return self.cdf(y - 1, eta, 1) + self.cdf(y, eta, 1) - 1

    def variance(self, eta: Floats) -> Floats:
        return np.maximum((1 - (self.prediction(eta) ** 3).sum(axis=1)) / 3, 1e-300)

    def information(self, eta: Floats) -> Floats:
        return self.variance(eta)

    def cdf(self, y: Floats, eta: Floats, trials: Any) -> Floats:
        edges = np.array([-np.inf, *self.thresholds, np.inf])
        place = np.clip(np.nan_to_num(y) + 1, 0, len(edges) - 1).astype(np.intp)
        return np.where(np.isnan(y), np.nan, logistic(edges[place] - eta))


FAMILIES: dict[str, type[MixedFamily]] = {
    "gaussian": MixedFamily,
    "binomial": Binomial,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "gamma": Gamma,
    "ordinal": Ordinal,
}
