"""Training of a vocabulary tree by hierarchical k-majority clustering."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feature_frontend.errors import InputError
from feature_frontend.loop_closure.vocabulary import Vocabulary

DEFAULT_BRANCHES, DEFAULT_LEVELS = 8, 5
ITERATION_COUNT = 10
MAX_SAMPLE_SIZE = 20_000  # The descriptors from which the children of one node are computed.


def train_vocabulary(
    images: Sequence[np.ndarray],
    branches: int = DEFAULT_BRANCHES,
    levels: int = DEFAULT_LEVELS,
    seed: int = 0,
) -> Vocabulary:
    """Train a vocabulary.

    Args:
        images: Each image's binary descriptors, (N, 32) uint8.
        branches: The most children of a node.
        levels: The depth of the tree.
        seed: The seed of the clusters' initialization.

    Raises:
        InputError: Fewer than two images have descriptors.
    """
    if sum(len(descriptors) > 0 for descriptors in images) < 2:
        raise InputError("a vocabulary needs at least two images with texture; give more")
    rng, parents, centers = np.random.default_rng(seed), [0], [np.zeros(32, np.uint8)]
    queue = deque([(0, 1, np.concatenate(images))])
    while queue:
        node, level, descriptors = queue.popleft()
        child_centers = _compute_centers(rng, descriptors, branches)
        blocks = np.array_split(descriptors, len(descriptors) // MAX_SAMPLE_SIZE + 1)
        nearest = np.concatenate([_find_nearest(_to_signs(b), child_centers) for b in blocks])
        for child in np.unique(nearest):
            members = descriptors[nearest == child]
            if level < levels and len(members) > branches:
                queue.append((len(parents), level + 1, members))
            parents.append(node)
            centers.append(np.packbits(child_centers[child] > 0))

    tree = Vocabulary(branches, levels, np.array(parents), np.array(centers), np.zeros(0))
    image_counts = np.zeros(len(parents))
    for descriptors in images:
        image_counts[tree.quantize_descriptors(descriptors)] += 1  # A repeated word counts once.
    weights = np.log(len(images) / np.maximum(image_counts, 1)) * (image_counts > 0)
    return replace(tree, weights=weights.astype(np.float32))


def _to_signs(descriptors: np.ndarray) -> np.ndarray:
    """Return the bits as ±1, for which the largest dot product is the least Hamming distance."""
    return np.unpackbits(descriptors, axis=1).astype(np.float32) * 2 - 1


def _find_nearest(signs: np.ndarray, centers: np.ndarray) -> np.ndarray:
    return (signs @ centers.T).argmax(1)


def _compute_centers(
    rng: np.random.Generator, descriptors: np.ndarray, center_count: int
) -> np.ndarray:
    sample = _to_signs(descriptors[rng.permutation(len(descriptors))[:MAX_SAMPLE_SIZE]])
    centers = sample[:center_count]
    for _ in range(ITERATION_COUNT):
        memberships = np.eye(len(centers), dtype=np.float32)[_find_nearest(sample, centers)]
        centers = np.sign(memberships.T @ sample + 0.5 * centers)  # A tie keeps the bit.
    return centers
