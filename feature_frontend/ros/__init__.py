"""The ROS nodes. Nothing outside this package imports rclpy."""

from importlib import import_module

from feature_frontend.errors import InputError

INSTALL_HINTS = {
    "rclpy": "source your ROS 2 installation, or use `make demo`, which installs its own",
    # A plain `colcon build` stops at the root package.xml, and never sees msgs/.
    "feature_frontend_msgs.msg": "run `colcon build --base-paths src src/feature_frontend/msgs` "
    "in the workspace, and source install/setup.bash",
}


def require_ros() -> None:
    """Raise `InputError`, with an installation hint, if rclpy or the messages are missing."""
    for module, hint in INSTALL_HINTS.items():
        try:
            import_module(module)
        except ImportError as error:
            raise InputError(f"{error}; {hint}") from None
