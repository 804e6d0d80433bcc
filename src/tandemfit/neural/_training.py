"""The one training loop."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from tandemfit._errors import TandemfitError
from tandemfit._progress import progress
from tandemfit.neural._devices import (
    find_device,
    flushed_denormals,
    precision,
    seeded,
    with_gradients,
)
from tandemfit.neural._multi_task import MultiTaskLayer
from tandemfit.neural._windows import Windows, errors, mean_squared_error

# With fewer steps than this between checks, patience runs out before a short series is learned.
_FEWEST_STEPS = 32
# Neighbouring steps have nearly the same weights, so the average needs only some of them.
_AVERAGE_EVERY = 4
# Weights, gradients, Adam's two moments, and the averaged, latest and best weights, in float32.
BYTES_PER_WEIGHT = 7 * 4


@dataclass(frozen=True)
class History:
    """Validation MSE before training and after each epoch."""

    validation: tuple[float, ...]

    @property
    def epochs(self) -> int:
        return len(self.validation) - 1

    @property
    def best_epoch(self) -> int:
        """The epoch whose weights were kept; 0 means the starting weights."""
        return self.validation.index(min(self.validation))


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """Adam on shuffled windows, stopped when validation MSE has not fallen for `patience` epochs.

    An epoch is one pass over the windows and at least 32 steps, unless `epoch_steps` sets it.
    What is validated, and kept if it is the best, is the mean of the weights over the epoch:
    at a constant rate Adam circles the optimum, and the mean lies nearer to it.

    `sharpness` above zero is the radius ρ of sharpness-aware minimisation (Foret et al. 2021).
    """

    learning_rate: float = 1e-3
    batch_size: int = 32
    max_epochs: int = 100
    patience: int = 3
    epoch_steps: int | None = None
    sharpness: float = 0.0
    device: str = "auto"
    random_state: int = 0

    def __post_init__(self) -> None:
        least = {"batch_size": 1, "max_epochs": 0, "patience": 1, "random_state": 0}
        if self.epoch_steps is not None:
            least["epoch_steps"] = 1
        for name, bound in least.items():
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or value < bound:
                raise TandemfitError(f"{name} must be a whole number from {bound}, not {value!r}.")
        if isinstance(self.learning_rate, str) or not 0 < self.learning_rate < math.inf:
            raise TandemfitError(f"learning_rate must be above 0, not {self.learning_rate!r}.")
        if not 0 <= self.sharpness < math.inf:
            raise TandemfitError(f"sharpness must be 0 or more, not {self.sharpness!r}.")

    @with_gradients()
    def fit(self, network: nn.Module, train: Windows, validation: Windows) -> History:
        """Train `network` in place, and leave it on the device with its best weights.

        A `MultiTaskLayer` minimises its own loss, and any other module the mean squared error.
        Parameters with `requires_grad=False` stay as they are.
        """
        device = find_device(self.device)
        network.to(device)
        train, validation = train.to(device), validation.to(device)
        parameters = [p for p in network.parameters() if p.requires_grad]
        if not parameters:
            raise TandemfitError("The network has no parameter to train.")
        optimiser = torch.optim.Adam(parameters, lr=self.learning_rate, fused=True)
        with (
            seeded(self.random_state, device),
            flushed_denormals(),
            progress(f"Training {type(network).__name__}", self.max_epochs) as advance,
        ):
            batches = self._batches(train, device, precision(network))
            history = History((self._validate(network, validation, epoch=0),))
            best = _copy_state(network)
            try:
                for epoch in range(1, self.max_epochs + 1):
                    steps = islice(batches, self._steps(train))
                    averaged = self._run_epoch(network, optimiser, steps, epoch)
                    latest = _copy_state(network)
                    network.load_state_dict(averaged)
                    score = self._validate(network, validation, epoch)
                    network.load_state_dict(latest)
                    history = History((*history.validation, score))
                    advance(1)
                    if history.best_epoch == epoch:
                        best = averaged
                    elif epoch - history.best_epoch >= self.patience:
                        break
            finally:
                network.load_state_dict(best)
                network.zero_grad()
                network.eval()
        return history

    @torch.no_grad()
    def evaluate(self, network: nn.Module, windows: Windows) -> tuple[float, float]:
        """Mean squared and mean absolute error over every window, step and channel."""
        device = find_device(self.device)
        network.to(device).eval()
        windows = windows.to(device)
        sums, dtype = [], precision(network)
        for start in range(0, len(windows), self.batch_size):
            x, y = windows[start : start + self.batch_size]
            error, count = errors(network(x.to(dtype)), y)
            sums.append(torch.stack([error.square().sum(), error.abs().sum(), count]))
        squared, absolute, total = torch.stack(sums).cpu().double().sum(0).tolist()
        return squared / total, absolute / total

    def _steps(self, train: Windows) -> int:
        return self.epoch_steps or max(math.ceil(len(train) / self.batch_size), _FEWEST_STEPS)

    def _batches(
        self, train: Windows, device: torch.device, dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            order = torch.randperm(len(train)).to(device)
            for start in range(0, len(train), self.batch_size):
                x, y = train[order[start : start + self.batch_size]]
                yield x.to(dtype), y.to(dtype)

    def _run_epoch(
        self,
        network: nn.Module,
        optimiser: torch.optim.Optimizer,
        batches: Iterator[tuple[Tensor, Tensor]],
        epoch: int,
    ) -> dict[str, Tensor]:
        """Take a step per batch, and return the mean of the weights along the way."""
        network.train()
        live, averaged = network.state_dict(), _copy_state(network)
        floats = [name for name, value in live.items() if value.is_floating_point()]
        for step, (x, y) in enumerate(batches):
            loss = self._step(partial(_loss, network, x, y), optimiser)
            if step % _AVERAGE_EVERY == 0:
                # Reading the loss waits for a GPU, so it too is not done at every step.
                self._require_finite(float(loss), "training loss", epoch)
                for name in floats:
                    averaged[name].lerp_(live[name], 1 / (step // _AVERAGE_EVERY + 1))
        return averaged

    def _step(self, objective: Callable[[], Tensor], optimiser: torch.optim.Optimizer) -> Tensor:
        optimiser.zero_grad()
        loss = objective()
        torch.autograd.backward(loss)
        if self.sharpness:
            # To first order the worst point within ρ of w is w + ρ g/‖g‖; Adam gets the
            # gradient from there, and steps from w.
            pairs = [(p, p.grad) for p in optimiser.param_groups[0]["params"] if p.grad is not None]
            with torch.no_grad():
                length = torch.stack([gradient.norm() for _, gradient in pairs]).norm()
                reach = self.sharpness / (length + 1e-12)
                for weight, gradient in pairs:
                    weight.add_(gradient.mul_(reach))
            optimiser.zero_grad()
            torch.autograd.backward(objective())
            with torch.no_grad():
                for weight, ascent in pairs:
                    weight.sub_(ascent)
        optimiser.step()
        return loss.detach()

    def _validate(self, network: nn.Module, validation: Windows, epoch: int) -> float:
        score = self.evaluate(network, validation)[0]
        self._require_finite(score, "validation error", epoch)
        return score

    def _require_finite(self, value: float, what: str, epoch: int) -> None:
        if not math.isfinite(value):
            raise TandemfitError(
                f"The {what} is {value} in epoch {epoch}. Lower learning_rate (now "
                f"{self.learning_rate:g}), and check that the series are standardised."
            )


def _loss(network: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    if isinstance(network, MultiTaskLayer):
        return network.loss(x, y)
    return mean_squared_error(network(x), y)


def _copy_state(network: nn.Module) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in network.state_dict().items()}
