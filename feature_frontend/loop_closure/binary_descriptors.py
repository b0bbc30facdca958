"""256-bit descriptors derived from any extractor's, for ORB-SLAM and its vocabularies.

Stored vocabularies depend on every constant here.
"""

from functools import cache

import numpy as np

BIT_COUNT = 256
# Hyperplanes that miss the origin separate fewer pairs, which scales all Hamming distances down.
# With this offset, as many unrelated pairs lie within ORB-SLAM's threshold of 100 as with ORB.
HYPERPLANE_OFFSET = 0.45


def binarize_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Convert unit vectors (N, D) to (N, 32) uint8."""
    projections = descriptors @ _make_hyperplane_normals(descriptors.shape[1])
    return np.packbits(projections > HYPERPLANE_OFFSET, axis=1)


def compute_hamming_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distances between (..., 32) uint8 arrays that broadcast."""
    return _make_popcount_table().take((first ^ second).view(np.uint16)).sum(-1, np.uint16)


@cache
def _make_hyperplane_normals(dimension: int) -> np.ndarray:
    """Return random normals (dimension, BIT_COUNT), in orthogonal sets."""
    set_count = -(-BIT_COUNT // dimension)
    # `RandomState`, unlike `Generator`, guarantees the same stream in every numpy version.
    matrices = np.random.RandomState(0).randn(set_count, dimension, dimension)
    bases = [q * np.sign(r.diagonal()) for q, r in map(np.linalg.qr, matrices)]
    return (np.hstack(bases)[:, :BIT_COUNT] * dimension**0.5).astype(np.float32)


@cache
def _make_popcount_table() -> np.ndarray:
    """Return the number of set bits of every 16-bit value."""
    bits = np.unpackbits(np.arange(2**16, dtype=np.uint16).view(np.uint8))
    return bits.reshape(-1, 16).sum(1, np.uint8)
