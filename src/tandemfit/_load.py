"""Opening a saved model of any kind."""

from importlib import import_module
from os import PathLike
from typing import Any

from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import read_model
from tandemfit._text import quoted

# A file names its kind and this table names the code, so a file can never choose an import.
_HOMES = {
    "CovarianceRidge": "tandemfit._models.estimators.covariance",
    "Forecaster": "tandemfit.forecast",
    "MixedModel": "tandemfit._mixed.model",
    "NeuralForecaster": "tandemfit.neural",
    "SharedRidge": "tandemfit._models.estimators.ridge",
    "SubspaceRegressor": "tandemfit._models.estimators.subspace",
    "TandemClassifier": "tandemfit._models.estimators.classifier",
    "TandemRegressor": "tandemfit._models.estimators.tandem",
}


def load(path: str | PathLike[str]) -> Any:
    """Open a model written by `save` or by a command, in this release or any earlier one.

    The file holds arrays and JSON only, so opening it runs no code. A damaged or foreign file,
    or one from a newer release, raises `TandemfitError`.
    """
    file = read_model(path)
    if file.kind not in _HOMES:
        raise TandemfitError(
            f"{file.name} holds a model of kind {quoted(file.kind)}, which this release does not "
            "know. Upgrade tandemfit."
        )
    model_class = getattr(import_module(_HOMES[file.kind]), file.kind)
    try:
        return model_class._from_file(file)
    except TandemfitError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise file.damaged("its parts do not fit together") from error
