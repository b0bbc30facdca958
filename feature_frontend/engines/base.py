"""The interface that every engine implements."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

Precision = Literal["fp32", "fp16", "bf16"]


class TensorSpec(NamedTuple):
    """A tensor's shape and numpy type name."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class StaticGraph:
    """An ONNX graph whose shapes are all fixed."""

    onnx: bytes
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


def collect_tensor_specs(graphs: Mapping[str, StaticGraph]) -> dict[str, TensorSpec]:
    """Return every input and output of the graphs, by name."""
    return {name: spec for g in graphs.values() for name, spec in (g.inputs | g.outputs).items()}


class Session(Protocol):
    """Graphs that share one buffer for each tensor name. Calls take effect in order."""

    def write(self, **arrays: np.ndarray) -> None:
        """Copy arrays of the buffers' own shapes in."""

    def run(self, *graphs: str) -> None:
        """Run the named graphs, in order."""

    def read(self, *names: str) -> list[np.ndarray]:
        """Wait for the device, and return copies."""


class Engine(Protocol):
    """Constructed with a thread limit; raises `EngineError` with a hint where it cannot run."""

    description: str
    precisions: tuple[Precision, ...]  # fastest first, and fp32 last

    def open(self, graphs: Mapping[str, StaticGraph]) -> Session:
        """Load the graphs, and allocate their buffers as zeros."""
