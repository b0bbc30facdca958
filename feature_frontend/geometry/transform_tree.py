"""The static transforms of a robot, as published on `/tf_static`."""

from typing import Any

import numpy as np

from feature_frontend.geometry.rotation import invert_pose, make_pose, quaternion_to_matrix


class TransformTree:
    """Poses between TF frames. A leading slash in a frame's name is ignored, as in tf2."""

    def __init__(self) -> None:
        self._parents: dict[str, tuple[str, np.ndarray]] = {}

    def add_transform(self, stamped: Any) -> None:
        """Add a `geometry_msgs/TransformStamped`. An invalid one is ignored, as in tf2."""
        rotation, translation = stamped.transform.rotation, stamped.transform.translation
        quaternion = [rotation.x, rotation.y, rotation.z, rotation.w]
        position = [translation.x, translation.y, translation.z]
        if any(quaternion) and np.isfinite(quaternion + position).all():
            pose = make_pose(quaternion_to_matrix(quaternion), position)
            parent = stamped.header.frame_id.lstrip("/")
            self._parents[stamped.child_frame_id.lstrip("/")] = parent, pose

    def find_pose(self, target_frame: str, source_frame: str) -> np.ndarray | None:
        """Return the (4, 4) pose from `source_frame` to `target_frame`; None if unconnected."""
        target_root, target_pose = self._find_root(target_frame)
        source_root, source_pose = self._find_root(source_frame)
        return invert_pose(target_pose) @ source_pose if target_root == source_root else None

    def _find_root(self, frame: str) -> tuple[str, np.ndarray]:
        frame, pose = frame.lstrip("/"), np.eye(4)
        for _ in self._parents:  # Bounded, in case the tree has a cycle.
            if frame not in self._parents:
                break
            frame, parent_pose = self._parents[frame]
            pose = parent_pose @ pose
        return frame, pose
