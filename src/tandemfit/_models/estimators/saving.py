"""What a task estimator puts in a model file, a pickle or a copy."""

import pickle
from copy import copy, deepcopy
from numbers import Integral
from typing import Any, Self

from sklearn.base import BaseEstimator

from tandemfit import __version__
from tandemfit._arguments import require_choice
from tandemfit._engine.arrays import Floats
from tandemfit._errors import notify
from tandemfit._io.model_file import ModelFile, Saveable, Section
from tandemfit._models.estimators.attributes import FittedAttributes
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.inspection import read_infinity, spell_infinity
from tandemfit._models.results.without_data import without_data
from tandemfit._models.storage.model import model_from_file, model_to_file

_STREAM = f"stream of {__version__}"
_POLICIES = "unseen", "out_of_range", "log_output", "keep_data"  # these may change after a fit


class SavedEstimator(FittedAttributes, Saveable, BaseEstimator):  # type: ignore[misc]
    """The fitted model, with the arguments that it was fitted under."""

    keep_data: bool

    def _adopt(self, model: FittedModel) -> None:
        """Take a model that did not come from this estimator's chunks, and forget those."""
        self.__dict__.pop("_chunks", None)
        self._model, self._fitted_with = model, self.get_params(deep=False)

    def _has_model(self) -> bool:
        return self.__sklearn_is_fitted__()

    def _to_file(self) -> Section:
        require_choice("keep_data", self.keep_data, [True, False])
        model = self._fitted
        if not self.keep_data:
            fitted = copy(self).set_params(**self._fit_arguments())
            tuned, is_ridge = fitted._tunes_sharing(), fitted._is_ridge()
            model = without_data(model, self._task_results, tuned=tuned, is_ridge=is_ridge)
        elif not model.has_data:
            notify("keep_data=True has nothing to keep: the model was saved without its data once.")
        header, arrays = model_to_file(model)
        return header | {"arguments": self._saved_arguments()}, arrays

    def __getstate__(self) -> dict[str, Any]:
        # A stream in progress knows more than its model: the folds, and what is still undecided.
        stream = {_STREAM: pickle.dumps(self._chunks)} if hasattr(self, "_chunks") else {}
        routing = {name: value for name, value in vars(self).items() if name == "_metadata_request"}
        if not stream or self.keep_data:
            return super().__getstate__() | stream | routing
        return copy(self).set_params(keep_data=True).__getstate__() | {"keep_data": False}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy stays in this process, and so keeps the statistics."""
        twin = copy(self)
        twin.__dict__.update(deepcopy({k: v for k, v in vars(self).items() if k != "_model"}, memo))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another release's stream is made of its private classes, so the model stands for it."""
        super().__setstate__({k: v for k, v in state.items() if not k.startswith("stream")})
        if _STREAM in state:
            self._chunks = pickle.loads(state[_STREAM])

    @classmethod
    def _from_file(cls, file: ModelFile) -> Self:
        estimator = cls(**cls._loaded_arguments(file.value("arguments", dict)))
        estimator._check_arguments()
        estimator._adopt(model_from_file(file))
        return estimator

    def _fit_arguments(self) -> dict[str, Any]:
        """Those that the model was fitted with, whatever ``set_params`` has changed since."""
        fitted = self._fitted_with.items()
        return {name: getattr(self, name) if name in _POLICIES else value for name, value in fitted}

    def _saved_arguments(self) -> dict[str, Any]:
        """The fit's arguments as JSON. A splitter or a generator describes a run that is over."""
        arguments = self._fit_arguments()
        for name in "cv", "random_state":
            arguments[name] = (
                arguments[name] if isinstance(arguments[name], str | Integral) else None
            )
        return {name: spell_infinity(value) for name, value in arguments.items()}

    @classmethod
    def _loaded_arguments(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return {name: read_infinity(value) for name, value in saved.items()}

    # What follows is for subclasses to refine.

    def _check_arguments(self) -> None:
        require_choice("keep_data", self.keep_data, [True, False])

    def _is_ridge(self) -> bool:
        """Whether the theory can take the fit as it is."""
        return False

    def _task_results(self, lines: Lines) -> dict[str, Floats]:
        """(T, ...) whatever else it reads from the statistics, to keep in their place."""
        return {}

    def _tunes_sharing(self) -> bool:
        return True
