"""Opening a saved model of any kind."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import ModelFile, read_model
from tandemfit._text import quoted

if TYPE_CHECKING:
    from tandemfit._models.fitted.model import FittedModel

T = TypeVar("T")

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
    return _checked(getattr(import_module(_HOMES[file.kind]), file.kind)._from_file, file)


def load_core(path: str | PathLike[str], **policies: str) -> "FittedModel | None":
    """What a task estimator predicts with; None for a model of another kind.

    Without the estimator around it, this needs neither scikit-learn nor pandas. `policies` replace
    the saved `unseen`, `out_of_range` and `log_output`.
    """
    from tandemfit._models.storage.model import model_from_file

    def read(file: ModelFile) -> "FittedModel":
        model, own = model_from_file(file), file.value("arguments", dict) | policies
        roles = replace(model.schema.roles, unseen=own["unseen"], out_of_range=own["out_of_range"])
        return model.with_policies(roles, predicts_mean=own.get("log_output") == "mean")

    file = read_model(path)
    return _checked(read, file) if "._models." in _HOMES.get(file.kind, "") else None


def _checked(read: Callable[[ModelFile], T], file: ModelFile) -> T:
    try:
        return read(file)
    except TandemfitError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise file.damaged("its parts do not fit together") from error
