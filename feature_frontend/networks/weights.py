"""A network's weights on disk: one safetensors file that names its network and settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from feature_frontend.errors import InputError, format_error
from feature_frontend.utils.files import write_atomically

WEIGHTS = "weights.safetensors"

Network = TypeVar("Network", bound=nn.Module)


def save_network(network: nn.Module, path: Path) -> None:
    """Write the weights and the constructor arguments of `network`."""
    tensors = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    metadata = {"network": type(network).__name__, "settings": json.dumps(network.settings)}
    write_atomically(path, save(tensors, metadata))


def load_network(network_class: type[Network], path: Path) -> Network:
    """Return the network that `save_network` wrote, in evaluation mode.

    Raises:
        InputError: The file is unreadable, or holds another network.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {format_error(error)}") from None
    if metadata.get("network") != network_class.__name__:
        raise InputError(
            f"{path} holds a {metadata.get('network')} network, not a {network_class.__name__}"
        )
    return load_weights(network_class(**json.loads(metadata["settings"])), load_file(path), path)


def load_weights(network: Network, weights: Mapping[str, Tensor], source: Path) -> Network:
    """Load `weights` into `network`, and return it in evaluation mode.

    Raises:
        InputError: Names or shapes differ. The message names `source`.
    """
    try:
        network.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"{source} is incompatible with {type(network).__name__}: {format_error(error)[:300]}"
        ) from None
    return network.eval()
