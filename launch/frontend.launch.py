"""Start the front-end node. `--show-args` lists the arguments."""

from feature_frontend.ros.launch_actions import create_launch_description
from feature_frontend.ros.launch_arguments import FRONTEND_FIELDS, describe_frontend_node


def generate_launch_description():
    """Return the description that `ros2 launch` runs."""
    return create_launch_description(
        "frontend.launch.py", FRONTEND_FIELDS, lambda arguments: [describe_frontend_node(arguments)]
    )
