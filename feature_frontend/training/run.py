"""The options, data and output of a training run: what all recipes share."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from feature_frontend.config import Config
from feature_frontend.errors import InputError
from feature_frontend.models import registry
from feature_frontend.networks.export import NETWORK_CLASSES, export_model
from feature_frontend.networks.weights import WEIGHTS, load_network
from feature_frontend.training.data.images import TrainingImage
from feature_frontend.training.data.pairs import BatchExtractor, PairSampler
from feature_frontend.training.device import select_device
from feature_frontend.training.rendering.textures import build_atlas
from feature_frontend.training.trainer import (
    LossFunction,
    Schedule,
    fit,
    get_rank,
)
from feature_frontend.utils.outputs import Output, OutputSet, resolve_path

Network = TypeVar("Network", bound=nn.Module)
Item = TypeVar("Item")

VALIDATION_INTERVAL = 50  # Every 50th image is held out.
FINE_TUNING_RATE_FACTOR = 0.4
# A killed process may leave a partial checkpoint.
OUTPUT_PATTERNS = *registry.MODEL_FILE_PATTERNS, "*.onnx", "*.resume", ".partial-*/*"


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `feature-frontend train`, whose help describes them."""

    inputs: Sequence[Path]
    out: Path
    config: Config
    steps: int | None = None
    minutes: float | None = None
    worlds: int | None = None
    pairs: int | None = None
    start: str | None = None
    teacher: Path | None = None
    seed: int = 0
    image_topic: str = ""
    overwrite: bool = False

    def declare_output(self) -> tuple[OutputSet, Output]:
        """Declare `out`. A directory that holds only checkpoints needs no `--overwrite`."""
        if (resolve_path(self.out) / WEIGHTS).exists() and not self.overwrite:
            raise InputError(
                f"{self.out} holds a finished model; name another --out, or pass --overwrite"
            )
        installed = registry.list_models("extractor") | registry.list_models("matcher")
        names = filter(None, [self.start, self.config.extractor, self.config.matcher])
        models = [installed.get(name.lower(), name) for name in names]
        outputs = OutputSet([*self.inputs, self.teacher, *models], overwrite=True)
        return outputs, outputs.add_directory(self.out, OUTPUT_PATTERNS)


@dataclass(frozen=True)
class Stage:
    """The defaults of one call of `trainer.fit`. `name` names its checkpoint."""

    name: str
    steps: int
    learning_rate: float
    time_fraction: float = 1.0


@dataclass(frozen=True)
class TrainingRun:
    """The options and data of a run, and the operations that the recipes share."""

    options: TrainingOptions
    images: list[TrainingImage]

    @cached_property
    def atlas(self) -> Tensor:
        """All images as textures, on the training device."""
        return build_atlas([item.image for item in self.images], select_device())

    @property
    def texture_splits(self) -> list[np.ndarray]:
        """The rows of `atlas` for training, and those for validation."""
        return [np.array(split) for split in split_items(range(len(self.images)))]

    def create_network(self, network_class: type[Network], role: str, **settings: Any) -> Network:
        """Load the model that `--start` names, or else initialize a network with `settings`."""
        if not self.options.start:
            return network_class(**settings)
        if role == "matcher":
            directory = registry.resolve_matcher(self.options.start, self.load_extractor()[1])
        else:
            directory = registry.resolve_model(role, self.options.start)
        return load_network(network_class, directory / WEIGHTS)

    def load_extractor(self) -> tuple[Any, str]:
        """Return the network that `--extractor` names, and the identifier of its descriptors."""
        directory = registry.resolve_model("extractor", self.options.config.extractor)
        metadata = registry.read_metadata(directory)
        network = load_network(NETWORK_CLASSES[metadata["network"]], directory / WEIGHTS)
        return network, metadata["descriptors"]

    def create_pair_losses(
        self, compute_losses: Callable, extractor: nn.Module, pair_count: int
    ) -> list[LossFunction]:
        """Bind `compute_losses` to a training sampler and to a validation sampler."""
        batch_extractor = BatchExtractor(extractor, select_device())
        create_sampler = partial(
            PairSampler, batch_extractor, self.atlas, pair_count=pair_count, seed=self.options.seed
        )
        training, validation = self.texture_splits
        return [
            partial(compute_losses, create_sampler(training, scene_count=self.options.worlds)),
            partial(compute_losses, create_sampler(validation, scene_count=2 * pair_count)),
        ]

    def fit(
        self, network: nn.Module, losses: Sequence[LossFunction], stage: Stage, **inputs: str
    ) -> None:
        """Train `network` with a training loss and a validation loss.

        `inputs` identify the other models that the result depends on.
        """
        options = self.options
        arrays = [item.image for item in self.images]
        arrays += [item.normals for item in self.images if item.normals is not None]
        schedule = Schedule(
            steps=options.steps or (sys.maxsize if options.minutes else stage.steps),
            learning_rate=stage.learning_rate * (FINE_TUNING_RATE_FACTOR if options.start else 1),
            seed=options.seed,
            duration_s=options.minutes and 60 * options.minutes * stage.time_fraction,
            inputs={
                "images": _hash_arrays(arrays),
                "model": repr(network),
                "start": options.start,
                "worlds": options.worlds,
                "pairs": options.pairs,
                **inputs,
            },
        )
        checkpoint_path = resolve_path(options.out) / f"{stage.name}.resume"
        fit(network, losses[0], losses[1], schedule, checkpoint_path)

    def export(self, network: nn.Module, compatible_descriptors: str | None = None) -> None:
        """Write the model directory of `network`."""
        self.write_output(lambda path: export_model(network, path, compatible_descriptors))

    def write_output(self, write_files: Callable[[Path], None]) -> None:
        """Replace the output directory, and its checkpoints, with what `write_files` writes."""
        if get_rank() == 0:
            outputs, output = self.options.declare_output()
            with outputs:
                output.staging_path.mkdir()
                write_files(output.staging_path)


def split_items(items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return the training split and the validation split."""
    if len(items) < 2:
        raise InputError("training needs at least two images with texture; give more")
    training = [item for index, item in enumerate(items) if index % VALIDATION_INTERVAL]
    return training, list(items[::VALIDATION_INTERVAL])


def _hash_arrays(arrays: Sequence[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()
