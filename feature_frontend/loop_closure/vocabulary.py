"""A vocabulary tree of binary words, in the text format that ORB-SLAM's DBoW2 reads.

The first line holds the branch count, the level count and DBoW2's scoring and weighting codes.
DBoW2 ignores the rest of that line, which identifies the extractor's descriptors. Each further line
is a node: its parent, 1 for a word, the 32 bytes of its center, and its weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from feature_frontend.config import Config
from feature_frontend.errors import InputError
from feature_frontend.loop_closure.binary_descriptors import compute_hamming_distance
from feature_frontend.models.registry import PRETRAINED_DIRECTORY, read_metadata, resolve_model
from feature_frontend.utils.files import read_text, write_atomically

VOCABULARY_DIRECTORY = PRETRAINED_DIRECTORY / "vocabulary"
MAX_BRANCHES, MAX_LEVELS = 20, 10  # DBoW2's limits.
L1_TF_IDF = "0", "0"  # DBoW2's codes for the scoring and the weighting.
DESCRIPTOR_ID_PREFIX = "# descriptors:"
COLUMN_COUNT = 35
PARENT_COLUMN, IS_WORD_COLUMN, CENTER_COLUMNS, WEIGHT_COLUMN = 0, 1, slice(2, 34), 34


@dataclass(frozen=True)
class BowVector:
    """The bag of words of an image.

    Attributes:
        words: (W,) node indices.
        weights: (W,) TF-IDF weights, which sum to 1.
    """

    words: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Vocabulary:
    """A tree with one row for each node. The root is row 0, and a parent precedes its children.

    Attributes:
        branches: The most children of a node.
        levels: The depth of the tree.
        parents: (nodes,) each node's parent.
        centers: (nodes, 32) uint8 cluster centers.
        weights: (nodes,) a word's inverse document frequency; 0 for other nodes.
        descriptor_id: The `descriptors` entry of the extractor's `model.json`; empty if unknown.
    """

    branches: int
    levels: int
    parents: np.ndarray
    centers: np.ndarray
    weights: np.ndarray
    descriptor_id: str = ""

    @classmethod
    def read(cls, path: Path | str) -> "Vocabulary":
        """Read a DBoW2 text file.

        Raises:
            InputError: The file is unreadable, truncated or corrupt, or has another scoring.
        """
        lines = [line for line in read_text(Path(path)).splitlines() if line.strip()]
        try:
            header, descriptor_id = _split_header(lines[0])
            branches, levels, *codes = header.split()
            rows = np.loadtxt(["0 " * COLUMN_COUNT, *lines[1:]], np.float32, ndmin=2)
            vocabulary = cls(
                int(branches),
                int(levels),
                rows[:, PARENT_COLUMN].astype(int),
                rows[:, CENTER_COLUMNS].astype(np.uint8),
                rows[:, WEIGHT_COLUMN].copy(),
                descriptor_id,
            )
        except (ValueError, IndexError):
            raise InputError(
                f"{path} is not a complete DBoW2 text vocabulary; "
                "write one with `feature-frontend vocabulary`"
            ) from None
        if tuple(codes) != L1_TF_IDF:
            raise InputError(f"{path} must use L1 scoring and TF-IDF: `0 0` in its first line")
        if not vocabulary._is_consistent_with(rows):
            raise InputError(f"{path} is truncated or corrupt: its lines do not form a tree")
        return vocabulary

    def _is_consistent_with(self, rows: np.ndarray) -> bool:
        parents = self.parents[1:]
        return bool(
            len(parents)
            and ((parents >= 0) & (parents <= np.arange(len(parents)))).all()
            and np.bincount(parents).max() <= self.branches <= MAX_BRANCHES
            and (rows[:, CENTER_COLUMNS] == self.centers).all()
            and (self.weights >= 0).all()
            and (self.is_word == rows[:, IS_WORD_COLUMN].astype(bool)).all()
        )

    def write(self, path: Path | str) -> None:
        """Write a DBoW2 text file atomically."""
        header = f"{self.branches} {self.levels} {' '.join(L1_TF_IDF)}"
        if self.descriptor_id:
            header += f" {DESCRIPTOR_ID_PREFIX} {self.descriptor_id}"
        rows = np.column_stack([self.parents, self.is_word, self.centers]).tolist()
        nodes = [
            f"{' '.join(map(str, row))} {weight:.4g}"
            for row, weight in zip(rows[1:], self.weights[1:], strict=True)
        ]
        # DBoW2 would read a final newline as one more node, with an undefined parent.
        write_atomically(Path(path), "\n".join([header, *nodes]).encode())

    @cached_property
    def is_word(self) -> np.ndarray:
        """(nodes,) whether each node is a leaf."""
        return np.bincount(self.parents[1:], minlength=len(self.parents)) == 0

    @cached_property
    def _children(self) -> np.ndarray:
        """(nodes, branches), padded with the first child. A word is its own child."""
        nodes = 1 + np.argsort(self.parents[1:], kind="stable")
        parents = self.parents[nodes]
        ranks = np.arange(len(nodes)) - np.searchsorted(parents, parents)
        table = np.arange(len(self.parents), dtype=np.int32)[:, None].repeat(self.branches, 1)
        table[parents[ranks == 0]] = nodes[ranks == 0, None]
        table[parents, ranks] = nodes
        return table

    def quantize_descriptors(self, binary_descriptors: np.ndarray) -> np.ndarray:
        """Return the word (N,) of each of `binary_descriptors` (N, 32)."""
        nodes = np.zeros(len(binary_descriptors), np.int32)
        while not self.is_word[nodes].all():
            children = self._children[nodes]
            centers = self.centers.take(children, 0)
            distances = compute_hamming_distance(centers, binary_descriptors[:, None])
            nodes = children[np.arange(len(nodes)), distances.argmin(1)]
        return nodes

    def compute_bow_vector(self, binary_descriptors: np.ndarray) -> BowVector:
        """Return the bag of words of an image's `binary_descriptors` (N, 32)."""
        words, counts = np.unique(self.quantize_descriptors(binary_descriptors), return_counts=True)
        weights = counts.astype(np.float32) * self.weights[words]
        return BowVector(words, weights / (weights.sum() + np.float32(1e-9)))

    def compute_l1_scores(self, query: BowVector, others: Sequence[BowVector]) -> np.ndarray:
        """Return DBoW2's L1 score of `query` with each of `others`, from 0 to 1."""
        query_weights = np.zeros_like(self.weights)
        query_weights[query.words] = query.weights
        return np.array(
            [np.minimum(query_weights.take(other.words), other.weights).sum() for other in others]
        )


def read_descriptor_id(config: Config) -> str:
    """Return the identifier of the descriptors of `config.extractor`."""
    return str(read_metadata(resolve_model("extractor", config.extractor))["descriptors"])


def find_vocabulary(config: Config) -> Path | None:
    """Return `config.vocabulary`, or else the bundled one for the extractor, or else None."""
    if config.vocabulary:
        return Path(config.vocabulary)
    descriptor_id = read_descriptor_id(config)
    for path in sorted(VOCABULARY_DIRECTORY.glob("*.txt")):
        with path.open() as file:
            if _split_header(file.readline())[1] == descriptor_id:
                return path
    return None


def load_vocabulary(config: Config) -> Vocabulary:
    """Read the vocabulary for `config`. A file that names no extractor is accepted for any.

    Raises:
        InputError: There is no vocabulary for the extractor, or it was trained for another.
    """
    hint = f"train one with `feature-frontend vocabulary IMAGES --extractor {config.extractor}`"
    if (path := find_vocabulary(config)) is None:
        raise InputError(
            f"no bundled vocabulary is compatible with the extractor {config.extractor}; "
            f"{hint}, and set `vocabulary`"
        )
    vocabulary, descriptor_id = Vocabulary.read(path), read_descriptor_id(config)
    if vocabulary.descriptor_id not in ("", descriptor_id):
        raise InputError(
            f"the vocabulary {path} was trained on {vocabulary.descriptor_id}, but "
            f"{config.extractor} is {descriptor_id}; unset `vocabulary`, or {hint}"
        )
    return vocabulary


def _split_header(line: str) -> tuple[str, str]:
    """Return DBoW2's part of the first line, and the descriptor identifier."""
    header, _, descriptor_id = line.partition(DESCRIPTOR_ID_PREFIX)
    return header, " ".join(descriptor_id.split())
