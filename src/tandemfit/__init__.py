"""Fit many small related data sets together."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tandemfit._errors import TandemfitError, TandemfitWarning

if TYPE_CHECKING:
    from tandemfit._load import load
    from tandemfit._mixed.model import MixedModel
    from tandemfit._models.estimators.classifier import TandemClassifier
    from tandemfit._models.estimators.covariance import CovarianceRidge
    from tandemfit._models.estimators.ridge import SharedRidge
    from tandemfit._models.estimators.subspace import SubspaceRegressor
    from tandemfit._models.estimators.tandem import TandemRegressor

__version__ = "0.2.0"
__all__ = [
    "CovarianceRidge",
    "MixedModel",
    "SharedRidge",
    "SubspaceRegressor",
    "TandemClassifier",
    "TandemRegressor",
    "TandemfitError",
    "TandemfitWarning",
    "load",
]

# Imported at first use, so that the command's help does not wait for scikit-learn.
_HOMES = {
    "CovarianceRidge": "_models.estimators.covariance",
    "MixedModel": "_mixed.model",
    "SharedRidge": "_models.estimators.ridge",
    "SubspaceRegressor": "_models.estimators.subspace",
    "TandemClassifier": "_models.estimators.classifier",
    "TandemRegressor": "_models.estimators.tandem",
    "load": "_load",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tandemfit' has no attribute {name!r}")
    return getattr(import_module(f"tandemfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
