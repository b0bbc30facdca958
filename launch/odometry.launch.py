"""Start the front-end and odometry nodes. `--show-args` lists the arguments."""

from feature_frontend.ros.launch_actions import create_launch_description
from feature_frontend.ros.launch_arguments import ODOMETRY_FIELDS, describe_odometry_nodes


def generate_launch_description():
    """Return the description that `ros2 launch` runs."""
    return create_launch_description("odometry.launch.py", ODOMETRY_FIELDS, describe_odometry_nodes)
