"""A network in a model file. Later releases must go on reading this layout.

The header has `network` (its name), `sizes` (the arguments that build it) and, with the layer,
`layer`. Arrays are `weights/NAME`, and `layer/write` and `layer/read`. The saved models among the
tests pin every NAME, so a renamed parameter needs a translation here.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from tandemfit._io.model_file import ModelFile, Section
from tandemfit.neural._blocks import Network
from tandemfit.neural._catalogue import NETWORKS
from tandemfit.neural._devices import seeded, single_precision
from tandemfit.neural._multi_task import MultiTaskLayer

_PENALTIES = ("correction_penalty", "base_penalty", "weight_decay")


def network_state(network: nn.Module) -> Section:
    """The header and arrays of a built-in network, with or without the layer."""
    header: dict[str, Any] = {}
    arrays = {}
    if isinstance(network, MultiTaskLayer):
        penalties = {name: np.asarray(getattr(network, name)).tolist() for name in _PENALTIES}
        header["layer"] = {"rank": network.rank, **penalties}
        arrays = {f"layer/{name}": p for name, p in network.named_parameters(recurse=False)}
        network = network.base
    assert isinstance(network, Network)
    (header["network"],) = (name for name, r in NETWORKS.items() if r.build is type(network))
    header["sizes"] = network.settings
    tensors = {f"weights/{name}": value for name, value in network.state_dict().items()} | arrays
    return header, {name: value.detach().numpy() for name, value in tensors.items()}


@single_precision()
def read_network(file: ModelFile, channels: int, horizon: int) -> nn.Module:
    name, sizes = file.value("network", str), file.value("sizes", dict)
    if name not in NETWORKS or (sizes["channels"], sizes["horizon"]) != (channels, horizon):
        raise file.damaged("its network is unknown, or does not match its series")
    if sizes.get("layers", 0) > len(file.arrays):
        raise file.damaged("its network has more layers than weights")

    def build() -> nn.Module:
        base = NETWORKS[name].build(**sizes)
        if (layer := file.optional("layer", dict)) is None:
            return base
        return MultiTaskLayer(base, channels=channels, horizon=horizon, **layer)

    # Shapes are checked on a network without storage, so wrong sizes cannot exhaust memory.
    with torch.device("meta"):
        outline = build()
    state = {}
    for key, value in outline.state_dict().items():
        own = isinstance(outline, MultiTaskLayer) and not key.startswith("base.")
        stored = f"layer/{key}" if own else f"weights/{key.removeprefix('base.')}"
        state[key] = torch.tensor(file.array(stored, value.shape, kinds="fi", finite=True))
    with seeded(0):
        network = build()
    network.load_state_dict(state)
    return network.eval()
