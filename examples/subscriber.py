"""A minimal back-end: it subscribes to `features` and prints the mean image motion.

python examples/subscriber.py
"""

from contextlib import suppress

import numpy as np
import rclpy
from feature_frontend_msgs.msg import Features
from rclpy.executors import ExternalShutdownException


def print_image_motion(message: Features) -> None:
    """Print the weighted mean displacement of the matches since the keyframe."""
    current_indices = np.reshape(message.match_indices, (-1, 2))[:, 1]
    if not len(current_indices):
        print(f"frame {message.frame_id}: no matches", flush=True)
        return
    current_px = np.reshape(message.keypoints, (-1, 2))[current_indices]
    keyframe_px = np.reshape(message.match_keyframe_keypoints, (-1, 2))
    weights = np.array(message.match_confidences) / np.square(message.match_sigmas_px)
    x, y = np.average(current_px - keyframe_px, axis=0, weights=weights)
    print(
        f"frame {message.frame_id}: {len(current_indices)} matches, "
        f"moved {x:+.1f}, {y:+.1f} px since keyframe {message.keyframe_id}",
        flush=True,
    )


if __name__ == "__main__":
    rclpy.init()
    node = rclpy.create_node("subscriber")
    node.create_subscription(Features, "features", print_image_motion, 10)
    with suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(node)
