"""Where training runs, and the process-wide state that it borrows."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from tandemfit._errors import TandemfitError


def find_device(name: str) -> torch.device:
    """The device called `name`; "auto" is the first there is of CUDA, MPS and the CPU."""
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [kind for kind, found in present.items() if found]
    if name == "auto":
        return torch.device(usable[0])
    kind, colon, index = str(name).partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in usable or (colon and not (index.isdecimal() and int(index) < count)):
        choices = ", ".join(repr(kind) for kind in ["auto", *usable])
        raise TandemfitError(f"There is no device {name!r} here. Use one of {choices}.")
    return torch.device(name)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Draw from `seed` on the CPU and on `device`, then put the caller's generators back."""
    if device is None or device.type == "cpu":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed))
            yield
    else:
        every = range(torch.cuda.device_count() if device.type == "cuda" else 1)
        with torch.random.fork_rng(devices=every, device_type=device.type):
            torch.manual_seed(seed)
            yield


def precision(network: nn.Module) -> torch.dtype:
    """The type of the numbers that a network computes with."""
    weights = (weight for weight in network.parameters() if weight.is_floating_point())
    return next((weight.dtype for weight in weights), torch.float32)


@contextmanager
def single_precision() -> Iterator[None]:
    """Build in float32 whatever the caller's default, so that a seed gives one model."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def with_gradients() -> Iterator[None]:
    """Allow training inside a caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """Round denormal numbers to zero: softmax makes many, and a CPU is very slow on them."""
    # PyTorch has no getter for the mode, but a flushed product shows it.
    before = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)
