"""The public class."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tandemfit._arguments import require_choice, require_count
from tandemfit._columns.table import Columns, as_columns
from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import ModelFile, Saveable, Section
from tandemfit._limits import MAX_QUADRATURE_NODES, require_at_most
from tandemfit._mixed import inference
from tandemfit._mixed.fitted import FAMILIES, FittedMixed, Settings
from tandemfit._mixed.formula import Formula
from tandemfit._mixed.storage import mixed_from_file, mixed_to_file
from tandemfit._mixed.summary import MixedSummary

if TYPE_CHECKING:
    import pandas as pd

    from tandemfit._mixed.sample import Sample


class _NoFitError(TandemfitError, AttributeError):
    """An ``AttributeError`` too, so that ``hasattr`` answers before ``fit``."""


@dataclass(eq=False)
class MixedModel(Saveable, home="tandemfit"):
    """A linear or generalised linear mixed model, for estimates, standard errors and tests.

    It takes lme4's formulas and maximises the same likelihoods. Fixed effects are never shrunk.

    Parameters
    ----------
    formula
        Such as ``"distance ~ age * Sex + (age | Subject)"``. It may use only a fixed list of
        functions, and is never run as code.
    family
        ``"gaussian"``, ``"binomial"`` (logit link), ``"poisson"`` or ``"negative_binomial"`` (log).
    reml
        Whether a Gaussian model is fitted by REML. Otherwise, and for the other families, the fit
        is by maximum likelihood.
    weights
        A column. For a Gaussian model, a row's noise variance is divided by its weight. For a
        binomial one it holds the trials, of which the response is the share that succeeded.
    quadrature
        Nodes of adaptive Gauss-Hermite quadrature, for a model that is not Gaussian and has one
        random effect. One node is Laplace's approximation.
    """

    formula: str
    family: str = "gaussian"
    reml: bool = True
    _: KW_ONLY
    weights: str | None = None
    quadrature: int = 1

    def fit(self, data: Any) -> Self:
        """Fit to a frame. Rows that lack a value of the formula's columns are left out."""
        from tandemfit._mixed.fitting import fit_mixed
        from tandemfit._mixed.sample import read_sample

        settings, formula = self._settings(), Formula.parse(self.formula)
        sample = read_sample(formula, settings, _as_columns(data))
        self._model = fit_mixed(formula, settings, sample)
        return self

    def effects(self, level: float = 95) -> "pd.DataFrame":
        """The fixed effects: term, estimate, std_error, df, statistic, p_value, lower and upper.

        ``df`` is Satterthwaite's for a Gaussian model. For the others it is infinite, which makes
        the statistic a z. Redundant columns have no row; ``redundant_`` names them.
        """
        return _frame(inference.effects(self._fitted, level))

    def variance_components(self) -> "pd.DataFrame":
        """A row for each variance, then for each pair of correlated effects, then for the noise.

        The columns are group, term, other (the second of a pair), variance (a pair's covariance),
        std_dev, correlation, and on a grouping's first row, icc: its share of the total variance.
        """
        return _frame(inference.variance_components(self._fitted))

    def level_effects(self) -> "pd.DataFrame":
        """Each level's departures from the fixed effects.

        The columns are column, level, term, estimate, std_error and rows. The errors take the fixed
        effects and the variances as known.
        """
        return _frame(inference.level_effects(self._fitted))

    def predict(self, data: Any, population: bool = False) -> Floats:
        """(n,) means, probabilities or expected counts, offsets included.

        With ``population`` every random effect is zero, and the groupings' columns are not needed.
        A new level's effects are zero too. A row with a missing value gets NaN.
        """
        require_choice("population", population, (True, False))
        model = self._fitted
        return model.mean(model.linear_predictor(_as_columns(data), population=population)[0])

    def test(self, hypothesis: Any, level: float = 95) -> "pd.DataFrame":
        """Test a contrast, or several at once. The result is one row, with ``effects``' columns.

        ``hypothesis`` is an equation (``"age + age:Sex[T.Male] = 0"``), a term of the formula (all
        of whose effects are zero), a list of these, or weights for the effects: a dictionary, a
        vector or a matrix. With several ``constraints`` the statistic is an F.
        """
        return _frame(inference.test(self._fitted, hypothesis, level))

    def compare(self, smaller: "MixedModel") -> "pd.DataFrame":
        """The likelihood-ratio test against a special case of this model, fitted to the same rows.

        The result is one row: statistic, df, p_value, and both models' log_likelihood and aic. Fits
        by REML are compared by their maximum likelihoods.
        """
        if not isinstance(smaller, MixedModel):
            raise TandemfitError(f"compare needs a fitted MixedModel, not {smaller!r:.60}.")
        return _frame(inference.compare(self._fitted, smaller._fitted))

    def summary(self, level: float = 95) -> MixedSummary:
        """The effects, the variances and the fit, to print. ``to_dict`` has them unrounded."""
        return MixedSummary(self._fitted, level)

    @property
    def log_likelihood_(self) -> float:
        """The restricted one, after REML."""
        return self._fitted.log_likelihood

    @property
    def aic_(self) -> float:
        return self._fitted.aic

    @property
    def bic_(self) -> float:
        return self._fitted.bic

    @property
    def icc_(self) -> float:
        """The intraclass correlation: all the groupings' share of what the fixed effects leave."""
        return self._fitted.icc

    @property
    def covariance_(self) -> Floats:
        """(p, p) of the estimates, in the order of ``effects``."""
        return self._fitted.fixed.covariance.copy()

    @property
    def dispersion_(self) -> float:
        """α in the negative binomial's variance μ + αμ², which is 1/θ in lme4. Otherwise 0."""
        return self._fitted.alpha

    @property
    def singular_(self) -> bool:
        """Whether a variance is zero, or some random effects are perfectly correlated."""
        return self._fitted.singular

    @property
    def redundant_(self) -> list[str]:
        """The columns that were left out, being combinations of earlier ones."""
        return self._fitted.names(kept=False)

    def _fit_within(self, columns: Columns, larger: "MixedModel") -> Self:
        """Fit to those rows that are complete for ``larger``."""
        return self.fit(columns.take(larger._sample(columns).rows))

    def _sample(self, data: Any) -> "Sample":
        from tandemfit._mixed.sample import read_sample

        model = self._fitted
        return read_sample(model.formula, model.settings, _as_columns(data))

    def _observed(self, data: Any) -> tuple[Floats, Floats, Floats]:
        """The complete rows' responses, as shares if binomial, their predictions and weights."""
        sample, model = self._sample(data), self._fitted
        actual = sample.y / sample.weight if model.settings.family == "binomial" else sample.y
        actual = actual if sample.success == model.success else 1 - actual
        predicted = self.predict(data)[sample.rows]
        known = ~np.isnan(predicted)
        return actual[known], predicted[known], sample.weight[known]

    @property
    def _fitted(self) -> FittedMixed:
        if not self._has_model():
            raise _NoFitError("This MixedModel is not fitted yet. Call fit first.")
        return self._model

    def _settings(self) -> Settings:
        require_choice("family", self.family, FAMILIES)
        require_choice("reml", self.reml, (True, False))
        require_count("quadrature", self.quadrature)
        require_at_most(self.quadrature, MAX_QUADRATURE_NODES, "nodes of quadrature")
        if self.quadrature > 1 and self.family == "gaussian":
            raise TandemfitError("A Gaussian model's likelihood is exact, and needs no quadrature.")
        if not isinstance(self.weights, str | None):
            raise TandemfitError("weights must be the name of a column.")
        if self.weights is not None and self.family not in ("gaussian", "binomial"):
            raise TandemfitError(
                "Counts take no weights. For an exposure, add offset(log(column))."
            )
        return Settings(
            self.formula, self.family, bool(self.reml), self.weights, int(self.quadrature)
        )

    def _has_model(self) -> bool:
        return "_model" in vars(self)

    def _to_file(self) -> Section:
        return mixed_to_file(self._fitted)

    @classmethod
    def _from_file(cls, file: ModelFile) -> Self:
        fitted = mixed_from_file(file)
        model = cls(**vars(fitted.settings))
        model._model = fitted
        return model


def _as_columns(data: Any) -> Columns:
    if not (columns := as_columns(data, argument="data")).named and not columns.index:
        raise TandemfitError("A formula names its columns, so data must be a frame.")
    return columns


def _frame(columns: inference.Results) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns)
