"""Start one front-end in each of the namespaces `front` and `rear`. Copy it for your robot."""

from pathlib import Path

from launch.actions import GroupAction, IncludeLaunchDescription

from launch import LaunchDescription


def generate_launch_description():
    """Return the description that `ros2 launch` runs."""
    frontend_file = str(Path(__file__).with_name("frontend.launch.py"))

    def include_frontend(namespace):
        arguments = {"namespace": namespace, "image_topic": "image_raw", "threads": "1"}
        include = IncludeLaunchDescription(frontend_file, launch_arguments=arguments.items())
        return GroupAction([include])  # The group scopes the arguments to this camera.

    return LaunchDescription([include_frontend("front"), include_frontend("rear")])
