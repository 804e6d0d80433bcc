"""The networks behind the same frames, dates, intervals and files as the linear forecaster."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from tandemfit._arguments import require_choice, require_count
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._limits import require_memory
from tandemfit._sources.shards import Shards
from tandemfit._text import Table, listing
from tandemfit.forecast._base import BaseForecaster
from tandemfit.forecast._windows.panel import Panel
from tandemfit.neural._catalogue import NETWORKS, Channels
from tandemfit.neural._channels import Standardised, choose_lookback
from tandemfit.neural._devices import find_device, seeded, single_precision, with_gradients
from tandemfit.neural._dlinear import DLinearU
from tandemfit.neural._engine import ROWS_PER_CALL, NeuralEngine
from tandemfit.neural._multi_task import MultiTaskLayer
from tandemfit.neural._penalties import check_layer_arguments, train_multi_task
from tandemfit.neural._storage import read_network
from tandemfit.neural._training import BYTES_PER_WEIGHT, History, Trainer


class NeuralForecaster(BaseForecaster, home="tandemfit.neural"):
    """Forecast many series with a neural network, optionally with the multi-task layer.

    It is used as `tandemfit.forecast.Forecaster` is, and takes the same arguments about the data,
    but refuses ``known``, ``holidays``, ``events`` and ``share_within``.
    The end of each series is held out to stop training, choose the layer's penalties and measure
    the intervals. The network is not trained again on that part.

    Parameters
    ----------
    model
        "dlinear-u", "dlinear-m", "transformer", "patchtst", "samformer" or "itransformer". Or a
        module of your own from (batch, series, lookback) to (batch, series, horizon), on
        standardised values; a copy of it is trained, and `lookback` must be given.
    multi_task
        Add `MultiTaskLayer` to the trained network, as `train_multi_task` does.
    lookback, learning_rate
        By default the model's published ones; the look-back is shorter on short series.
    sizes
        Keyword arguments of the network's class, such as ``{"width": 64}``.
    closed_form_start
        Whether "dlinear-u" starts from the closed-form fit, or from zero.
    correction_penalty, base_penalty, rank, weight_decay
        As in `train_multi_task`.
    batch_size
        Time points per step, each with every series. By default 32, and fewer past 32 series.
    max_epochs, patience, device, random_state
        As in `Trainer`.

    Attributes
    ----------
    network_, lookback_
        The trained module, on the CPU, and the length of its input.
    correction_penalty_, base_penalty_
        The layer's penalties; None without it.
    history_, layer_history_
        The `History` of the network, and of its training with the layer (None without it).
    """

    _together = True

    def __init__(
        self,
        horizon: int,
        *,
        model: str | nn.Module = "dlinear-u",
        multi_task: bool = False,
        lookback: int | Literal["auto"] = "auto",
        sizes: Mapping[str, float] | None = None,
        closed_form_start: bool = True,
        correction_penalty: float | Literal["auto"] = "auto",
        base_penalty: float | Sequence[float] | Literal["auto"] = "auto",
        rank: int | Literal["auto"] | None = "auto",
        weight_decay: float = 0.0,
        learning_rate: float | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] = "auto",
        max_epochs: int = 100,
        patience: int = 3,
        device: str = "auto",
        random_state: int = 0,
        freq: str | int | None = None,
        season_length: int | None = None,
        known: str | Sequence[str] | None = None,
        id_col: str | Sequence[str] = "unique_id",
        time_col: str | Sequence[str] = "ds",
        target_col: str = "y",
        gaps: str = "interpolate",
        duplicates: str = "error",
        missing_value: float | None = None,
        time_zone: str | None = None,
        holidays: str | None = None,
        events: Any = None,
        share_within: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(horizon, freq=freq, season_length=season_length, known=known, gaps=gaps)
        self.id_col, self.time_col, self.target_col = id_col, time_col, target_col
        self.duplicates, self.missing_value, self.time_zone = duplicates, missing_value, time_zone
        self.holidays, self.events, self.share_within = holidays, events, share_within
        self.model = model
        self.multi_task = multi_task
        self.lookback = lookback
        self.sizes = sizes
        self.closed_form_start = closed_form_start
        self.correction_penalty = correction_penalty
        self.base_penalty = base_penalty
        self.rank = rank
        self.weight_decay = weight_decay
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_epochs = max_epochs
        self.patience = patience
        self.device = device
        self.random_state = random_state

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self._roles.known:
            raise TandemfitError(
                "The networks read no covariates. Leave out known= (--known), or use the linear "
                "forecaster."
            )
        for name in ("holidays", "events", "share_within"):
            if getattr(self, name) is not None:
                raise TandemfitError(
                    f"The networks read only the series' past values. Leave out {name}= "
                    f"(--{name.replace('_', '-')}), or use the linear forecaster."
                )
        if self.lookback != "auto":
            require_count("lookback", self.lookback)
        if isinstance(self.model, nn.Module):
            if self.lookback == "auto" or self.sizes:
                raise TandemfitError("A module of your own needs lookback=, and takes no sizes=.")
            return
        require_choice("model", self.model, list(NETWORKS))
        spec = NETWORKS[self.model]
        if self.multi_task and spec.channels == "mixed":
            univariate = [name for name, r in NETWORKS.items() if r.channels != "mixed"]
            raise TandemfitError(
                f"{self.model} already reads the series together. The multi-task layer is for "
                f"{listing(univariate)}."
            )
        offered = list(inspect.signature(spec.build).parameters)[3:]
        if unknown := [name for name in self.sizes or {} if name not in offered]:
            raise TandemfitError(
                f"{self.model} has no size {listing(unknown)}. "
                f"It has {listing(offered, 9) if offered else 'none'}."
            )

    @property
    def _channels(self) -> Channels:
        if self.multi_task or isinstance(self.model, nn.Module):
            return "mixed"
        return NETWORKS[self.model].channels

    @single_precision()
    @with_gradients()
    def _train(self, panels: Shards[Panel]) -> NeuralEngine:
        if not panels.local:
            raise TandemfitError("A network trains in one process. Give it frame.compute().")
        (panel,) = panels.collect(lambda whole: whole)
        horizon, trainer = int(self.horizon), self._trainer(len(panel))
        if self.multi_task:
            check_layer_arguments(
                len(panel),
                horizon,
                self.correction_penalty,
                self.base_penalty,
                self.rank,
                self.weight_decay,
            )
        usual = NETWORKS[self.model].lookback if isinstance(self.model, str) else 0
        given = None if self.lookback == "auto" else int(self.lookback)
        lookback = choose_lookback(panel, horizon, given, usual)
        network = self._build(len(panel), lookback, trainer)
        series = Standardised.of(panel)
        train, validation = series.windows(lookback, horizon, by_time=self._channels == "mixed")
        if self.model == "dlinear-u" and self.closed_form_start:
            assert isinstance(network, DLinearU)
            series.fit_closed_form(network)
        histories = [trainer.fit(network, train, validation)]
        if self.multi_task:
            network, history = train_multi_task(
                network,
                train,
                validation,
                trainer=trainer,
                correction_penalty=self.correction_penalty,
                base_penalty=self.base_penalty,
                rank=self.rank,
                weight_decay=self.weight_decay,
            )
            histories.append(history)
            if history.best_epoch == 0:
                notify(
                    "The multi-task layer did not lower the validation error, so it stays at zero."
                )
        if 0 < histories[-1].best_epoch == histories[-1].epochs:
            notify(f"Validation error was still falling at max_epochs={self.max_epochs}. Raise it.")
        scaling = series.centre, series.scale
        return self._keep(
            NeuralEngine(network.cpu(), self._channels, lookback, horizon, *scaling, (*histories,))
        )

    def _trainer(self, n_series: int) -> Trainer:
        find_device(self.device)
        spec = NETWORKS[self.model] if isinstance(self.model, str) else Trainer()
        rate, batch = self.learning_rate, self.batch_size
        return Trainer(
            learning_rate=spec.learning_rate if rate == "auto" else rate,
            batch_size=min(max(ROWS_PER_CALL // n_series, 1), 32) if batch == "auto" else batch,
            max_epochs=self.max_epochs,
            patience=self.patience,
            sharpness=spec.sharpness,
            device=self.device,
            random_state=self.random_state,
        )

    def _build(self, n_series: int, lookback: int, trainer: Trainer) -> nn.Module:
        if isinstance(self.model, nn.Module):
            return copy.deepcopy(self.model)
        build, shape = NETWORKS[self.model].build, (n_series, lookback, int(self.horizon))
        with torch.device("meta"):
            outline = build(*shape, **self.sizes or {})
        weights = sum(weight.numel() for weight in outline.parameters())
        require_memory(
            BYTES_PER_WEIGHT * weights + outline.working_bytes() * trainer.batch_size,
            f"training {self.model} on {n_series:,} series",
            "Fit fewer series, shorten the look-back, or use the linear forecaster.",
        )
        with seeded(trainer.random_state):
            return build(*shape, **self.sizes or {})

    def _keep(self, engine: NeuralEngine) -> NeuralEngine:
        self.network_, self.lookback_ = engine.network, engine.lookback
        layer = engine.network if isinstance(engine.network, MultiTaskLayer) else None
        self.correction_penalty_ = layer.correction_penalty if layer else None
        self.base_penalty_ = layer.base_penalty if layer else None
        self.history_ = engine.histories[0]
        self.layer_history_ = engine.histories[1] if self.multi_task else None
        return engine

    def summary(self) -> Table:
        """A row for the network and one for the layer: epochs, and standardised validation MSE."""
        engine = self._fitted.engine
        assert isinstance(engine, NeuralEngine)
        name = self.model if isinstance(self.model, str) else type(self.model).__name__
        note = f"Look-back {engine.lookback:,}."
        if self.multi_task:
            note += f" correction_penalty={self.correction_penalty_},"
            note += f" base_penalty={self.base_penalty_}."
        columns = {
            "stage": [name, "multi-task layer"][: len(engine.histories)],
            "epochs": [history.epochs for history in engine.histories],
            "best_epoch": [history.best_epoch for history in engine.histories],
            "validation_mse": [min(history.validation) for history in engine.histories],
        }
        return Table(columns, title="Neural forecaster", note=note)

    def __getstate__(self) -> dict[str, Any]:
        # A module of the user's own has no file form.
        return dict(vars(self)) if isinstance(self.model, nn.Module) else super().__getstate__()

    def _to_file(self) -> Section:
        if isinstance(self.model, nn.Module):
            raise TandemfitError(
                "A model file holds no code, so it cannot rebuild a module of your own. Keep "
                "network_.state_dict() instead."
            )
        return super()._to_file()

    def _restore(self, file: ModelFile) -> NeuralEngine:
        n_series, horizon = len(self.series_), self.horizon
        network = read_network(file, n_series, horizon)
        centre, scale = (file.array(name, (n_series,), finite=True) for name in ("centre", "scale"))
        histories = tuple(History(tuple(map(float, run))) for run in file.value("validation", list))
        if not np.all(scale > 0) or file.value("network", str) != self.model:
            raise file.damaged("its scales or its network do not match its arguments")
        lookback = file.section("sizes").value("lookback", int)
        return self._keep(
            NeuralEngine(network, self._channels, lookback, horizon, centre, scale, histories)
        )
