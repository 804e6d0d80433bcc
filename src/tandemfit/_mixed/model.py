"""The public class."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

from tandemfit._arguments import require_choice, require_count
from tandemfit._columns.table import Columns, as_columns
from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import ModelFile, Saveable, Section
from tandemfit._limits import MAX_QUADRATURE_NODES, require_at_most
from tandemfit._mixed import anova, hypotheses, inference, means
from tandemfit._mixed.contrasts import Results
from tandemfit._mixed.families import FAMILIES
from tandemfit._mixed.fitted import FittedMixed, Settings
from tandemfit._mixed.formula import Formula
from tandemfit._mixed.prediction import RESIDUALS, Prediction
from tandemfit._mixed.storage import mixed_from_file, mixed_to_file
from tandemfit._mixed.summary import MixedSummary
from tandemfit._text import listing

if TYPE_CHECKING:
    import pandas as pd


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
        functions, and is never run as code. In a Gaussian model, ``us(visit | subject)`` or
        ``ar1(week | subject)`` makes a subject's residuals correlated.
    family
        ``"gaussian"``, ``"binomial"`` (logit link), ``"poisson"``, ``"negative_binomial"`` or
        ``"gamma"`` (log link), or ``"ordinal"`` (cumulative logit).
    reml
        Whether a Gaussian model is fitted by REML. Otherwise, and for the other families, the fit
        is by maximum likelihood.
    weights
        A column. For a Gaussian model, a row's noise variance is divided by its weight. For a
        binomial one it holds the trials, of which the response is the share that succeeded.
        Otherwise it is how many times the row counts, which need not be whole.
    quadrature
        Nodes of adaptive Gauss-Hermite quadrature, for a model that is not Gaussian and has one
        random effect. One node is Laplace's approximation.
    correction
        For the families other than the Gaussian. ``"auto"`` corrects the errors of counts and
        trials that are clearly overdispersed, and gives tests degrees of freedom that allow for few
        groups. ``None`` gives glmer's own errors and z tests. The estimates are the same.
    """

    formula: str
    family: str = "gaussian"
    reml: bool = True
    _: KW_ONLY
    weights: str | None = None
    quadrature: int = 1
    correction: str | None = "auto"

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

        ``df`` is Satterthwaite's, or for other families that of ``correction``. They also get
        ratio, ratio_lower and ratio_upper: odds ratios or rate ratios. An ordinal model has
        thresholds for its intercept. Redundant columns have no row; ``redundant_`` names them.
        """
        return _frame(inference.effects(self._fitted, level))

    def anova(self) -> "pd.DataFrame":
        """Type III F tests, as lmerTest's: term, df, df_residual, statistic and p_value.

        A term is averaged over the factors that it interacts with, however they are coded. It is
        tested where the covariates that it interacts with are zero.
        """
        return _frame(anova.anova(self._fitted))

    def means(
        self,
        factor: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        level: float = 95,
        *,
        at: Mapping[str, Any] | None = None,
    ) -> "pd.DataFrame":
        """Estimated marginal means, as emmeans's, on the response's scale.

        The columns are the factors, estimate, std_error, df, lower and upper. Other factors are
        averaged over with equal weights, and covariates are at their means, unless ``at`` gives
        values, as in ``{"week": [0, 6]}``. A response such as ``log(y)`` is transformed back. An
        ordinal model's means are on its latent scale.
        """
        return _frame(means.means(means.Grid.of(self._fitted, factor, by, at), level))

    def pairs(
        self,
        factor: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        adjust: str | None = "tukey",
        level: float = 95,
        *,
        at: Mapping[str, Any] | None = None,
    ) -> "pd.DataFrame":
        """The differences between ``means``, on the scale of the link.

        The columns are those of ``by``, contrast, estimate, std_error, df, p_value, statistic,
        lower and upper; and for logarithms ratio, ratio_lower and ratio_upper. ``adjust`` is
        ``"tukey"``, ``"holm"`` or ``None``, and applies within each level of ``by``.
        """
        return _frame(means.pairs(means.Grid.of(self._fitted, factor, by, at), adjust, level))

    def variance_components(self) -> "pd.DataFrame":
        """A row for each variance, then for each pair of correlated effects, then for the noise.

        The columns are group, term, other (the second of a pair), variance (a pair's covariance),
        std_dev, correlation, and on a grouping's first row, icc: its share of the total variance.
        """
        return _frame(inference.variance_components(self._fitted))

    def level_effects(self) -> "pd.DataFrame":
        """Each level's random effects: their conditional modes.

        The columns are column, level, term, estimate, std_error and rows. The errors take the fixed
        effects and the variances as known.
        """
        return _frame(inference.level_effects(self._fitted))

    def predict(self, data: Any, population: bool = False) -> Floats:
        """(n,) means, probabilities or expected counts, offsets included.

        With ``population`` every random effect is zero, and the groupings' columns are not needed.
        A new level's effects are zero too. A row with a missing value gets NaN. An ordinal
        model gives (n, J) probabilities, in the order of ``categories_``.
        """
        return self._fitted.family.prediction(self._prediction(data, population).eta)

    def predict_interval(
        self, data: Any, level: float = 90, population: bool = False
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Lower and upper bounds that hold ``level`` percent of new responses.

        For a new level, and with ``population``, they allow for a level that is yet to be seen.
        A binomial row gets those of its share if the table holds its trials, and otherwise those
        of its probability. An ordinal row gets two categories.
        """
        lower, upper = self._prediction(data, population).interval(level)
        return self._fitted.response.labelled(lower), self._fitted.response.labelled(upper)

    def residuals(self, data: Any, kind: str = "response", population: bool = False) -> Floats:
        """(n,) residuals of the rows, NaN for those that lack a value.

        ``"response"`` is actual less predicted; for an ordinal model, the chance of a lower
        category less that of a higher one. ``"pearson"`` divides that by its standard deviation.
        ``"quantile"`` residuals are standard normal in any family if the model holds.
        """
        require_choice("kind", kind, RESIDUALS)
        return self._prediction(data, population).residuals(kind)

    def test(self, hypothesis: Any, level: float = 95) -> "pd.DataFrame":
        """Test a contrast, or several at once. The result is one row, with ``effects``' columns.

        ``hypothesis`` is an equation (``"age + age:Sex[T.Male] = 0"``), a term of the formula,
        which is tested as in ``anova``, a list of these, or weights for the effects: a dictionary,
        a vector or a matrix. With several ``constraints`` the statistic is an F.
        """
        return _frame(hypotheses.test(self._fitted, hypothesis, level))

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
        """α in the negative binomial's variance μ + αμ², or the gamma's αμ². Otherwise 0."""
        return self._fitted.family.alpha

    @property
    def categories_(self) -> list[Any]:
        """An ordinal response's, from the lowest. Otherwise empty."""
        categories = self._fitted.response.categories
        return categories.ordered if categories else []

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
        from tandemfit._mixed.sample import read_sample

        model = larger._fitted
        return self.fit(columns.take(read_sample(model.formula, model.settings, columns).rows))

    def _prediction(self, data: Any, population: bool) -> Prediction:
        require_choice("population", population, (True, False))
        return Prediction.of(self._fitted, _as_columns(data), population=population)

    @property
    def _fitted(self) -> FittedMixed:
        if not self._has_model():
            raise _NoFitError("This MixedModel is not fitted yet. Call fit first.")
        return self._model

    def _settings(self) -> Settings:
        if not isinstance(self.family, str) or self.family not in FAMILIES:
            raise TandemfitError(
                f"family must be {listing(FAMILIES, 9, last='or')}, not {self.family!r}. Other "
                "families and links, zero inflation and hurdles are not supported."
            )
        if self.correction not in ("auto", None):
            raise TandemfitError(
                f"correction must be 'auto' or None, not {self.correction!r}. Kenward-Roger's is "
                "not supported: a Gaussian model gets Satterthwaite's degrees of freedom."
            )
        require_choice("reml", self.reml, (True, False))
        require_count("quadrature", self.quadrature)
        require_at_most(self.quadrature, MAX_QUADRATURE_NODES, "nodes of quadrature")
        if self.quadrature > 1 and self.family == "gaussian":
            raise TandemfitError("A Gaussian model's likelihood is exact, and needs no quadrature.")
        if not isinstance(self.weights, str | None):
            raise TandemfitError("weights must be the name of a column.")
        return Settings(
            *(self.formula, self.family, bool(self.reml), self.weights),
            *(int(self.quadrature), self.correction),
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


def _frame(columns: Results) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns)
