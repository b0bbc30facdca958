"""A bounded database of keyframes, which proposes loops and verifies them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from feature_frontend.errors import InputError
from feature_frontend.loop_closure.binary_descriptors import binarize_descriptors
from feature_frontend.loop_closure.vocabulary import BowVector, Vocabulary
from feature_frontend.tracking.keyframe import ImageFeatures
from feature_frontend.two_view.matches import KeypointMatches

MatchFunction = Callable[[ImageFeatures, ImageFeatures], KeypointMatches]

# The newest keyframes are never evicted, since a back-end has yet to query them.
PROTECTED_KEYFRAME_COUNT = 5


@dataclass(frozen=True)
class LoopMatch(KeypointMatches):
    """Matches between two stored keyframes. The fields are those of `MatchKeyframes.srv`.

    Attributes:
        track_ids: (M, 2) int64 track in the first and in the second keyframe.
    """

    track_ids: np.ndarray


@dataclass(frozen=True)
class KeyframeEntry:
    """What the database stores of a keyframe."""

    view: ImageFeatures
    track_ids: np.ndarray
    bow_vector: BowVector

    def count_common_tracks(self, other: "KeyframeEntry") -> int:
        """Return the number of tracks that both keyframes observe."""
        return len(np.intersect1d(self.track_ids, other.track_ids, assume_unique=True))


class KeyframeDatabase:
    """Stores keyframes under their `frame_id`.

    Args:
        capacity: The most keyframes to store.
        vocabulary: A vocabulary for the extractor's descriptors.
        match_keypoints: `TwoViewMatcher.match_keypoints`.
    """

    def __init__(
        self, capacity: int, vocabulary: Vocabulary, match_keypoints: MatchFunction
    ) -> None:
        self._capacity, self._vocabulary = capacity, vocabulary
        self._match_keypoints = match_keypoints
        self._entries: dict[int, KeyframeEntry] = {}
        self._overlaps: dict[tuple[int, int], int] = {}  # Between consecutive keyframes.

    @property
    def keyframe_ids(self) -> list[int]:
        """The stored keyframes, oldest first."""
        return list(self._entries)

    def clear(self) -> None:
        """Remove all keyframes."""
        self._entries.clear()

    def add(self, frame_id: int, view: ImageFeatures, track_ids: np.ndarray) -> None:
        """Store a keyframe with the `track_ids` (N,) of its keypoints, and evict one if full."""
        binary_descriptors = binarize_descriptors(view.features.descriptors)
        bow_vector = self._vocabulary.compute_bow_vector(binary_descriptors)
        self._entries[frame_id] = KeyframeEntry(view, track_ids, bow_vector)
        if len(self._entries) > self._capacity:
            del self._entries[self._select_redundant_keyframe()]

    def candidates(self, keyframe_id: int, count: int = 3) -> list[tuple[int, float]]:
        """Return up to `count` similar keyframes that have no track in common with `keyframe_id`.

        Returns:
            Each one's id and its score from 0 to 1, the best first.

        Raises:
            InputError: `keyframe_id` is not stored.
        """
        query, ids = self._get_entry(keyframe_id), self.keyframe_ids
        bow_vectors = [entry.bow_vector for entry in self._entries.values()]
        scores = self._vocabulary.compute_l1_scores(query.bow_vector, bow_vectors)
        ranking = (
            (ids[row], float(scores[row]))
            for row in np.argsort(-scores, kind="stable")
            if scores[row] > 0 and not query.count_common_tracks(self._entries[ids[row]])
        )
        return list(islice(ranking, max(count, 0)))

    def match(self, first_id: int, second_id: int) -> LoopMatch:
        """Match two keyframes, at any roll and across a wide baseline.

        Raises:
            InputError: One of the keyframes is not stored.
        """
        first, second = self._get_entry(first_id), self._get_entry(second_id)
        matches = self._match_keypoints(first.view, second.view)
        first_indices, second_indices = matches.indices.T
        track_ids = [first.track_ids[first_indices], second.track_ids[second_indices]]
        return LoopMatch(**vars(matches), track_ids=np.column_stack(track_ids))

    def _select_redundant_keyframe(self) -> int:
        """Return the keyframe with most tracks in common with its predecessor, or the oldest."""
        overlaps = {}
        for pair in pairwise(self.keyframe_ids[:-PROTECTED_KEYFRAME_COUNT]):
            overlap = self._overlaps.get(pair)
            if overlap is None:
                overlap = self._entries[pair[0]].count_common_tracks(self._entries[pair[1]])
            overlaps[pair] = overlap
        self._overlaps = overlaps
        if any(overlaps.values()):
            return max(overlaps, key=overlaps.__getitem__)[1]
        return next(iter(self._entries))

    def _get_entry(self, frame_id: int) -> KeyframeEntry:
        if frame_id not in self._entries:
            nearest = sorted(self._entries, key=lambda stored_id: abs(stored_id - frame_id))[:3]
            hint = f"the nearest are {sorted(nearest)}" if nearest else "none is kept yet"
            raise InputError(f"frame {frame_id} is not a kept keyframe; {hint}")
        return self._entries[frame_id]
