"""ROS parameters, derived from the settings' declarations."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from feature_frontend.config import (
    Config,
    Settings,
    drop_foreign_parameters,
    is_ros_parameter,
    read_settings,
)
from feature_frontend.errors import EngineError, InputError


def collect_settings(node: Node) -> dict[str, Any]:
    """Return the `config` file's settings, overridden by the node's start-up parameters.

    The node must have declared its parameter overrides automatically. ROS does not say which
    section an override came from, so one that resembles no setting is taken to be another node's.

    Raises:
        InputError: The `config` file cannot be read.
    """
    overrides = {
        name: parameter.value
        for name, parameter in node.get_parameters_by_prefix("").items()
        if not is_ros_parameter(name)
    }
    for name in overrides:
        node.undeclare_parameter(name)
    path = str(overrides.pop("config", ""))
    _declare_parameter(node, "config", path, "A YAML file of settings.")
    file_settings = read_settings(Path(path), node.get_fully_qualified_name()) if path else {}
    for name, value in file_settings.items():
        if name == "use_sim_time" and str(value).lower() == "true":
            node.set_parameters([Parameter(name, value=True)])
        elif name.startswith("qos_overrides.") and not node.has_parameter(name):
            node.declare_parameter(name, value)
    overrides = {name.lower(): value for name, value in drop_foreign_parameters(overrides).items()}
    return file_settings | overrides


def declare_settings(node: Node, settings: Settings, names: Iterable[str] = ()) -> None:
    """Declare the settings in `names`, or all of them, as parameters with their values."""
    fields = type(settings).model_fields
    for name in names or fields:
        _declare_parameter(node, name, getattr(settings, name), fields[name].description or "")


def handle_parameter_changes(node: Node, configure: Callable[..., None] | None = None) -> None:
    """Pass changes of `Config` settings to `configure`, and reject all other changes.

    Setting a parameter to its current value succeeds, so `ros2 param load` accepts a dump.
    """

    def apply_changes(parameters: list[Parameter]) -> SetParametersResult:
        changes = {
            parameter.name: parameter.value
            for parameter in parameters
            if parameter.name != "use_sim_time"
            and node.has_parameter(parameter.name)
            and parameter.value != node.get_parameter(parameter.name).value
        }
        try:
            for name in changes:
                if configure is None or name not in Config.model_fields:
                    raise InputError(f"{name} is fixed at start; restart with the new value")
            if configure and changes:
                configure(**changes)
        except (InputError, EngineError) as error:
            return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)

    node.add_on_set_parameters_callback(apply_changes)


def _declare_parameter(node: Node, name: str, value: object, description: str) -> None:
    # Dynamically typed, so that `1` is accepted for a float. The settings validate the value.
    descriptor = ParameterDescriptor(description=description, dynamic_typing=True)
    node.declare_parameter(name, value, descriptor, ignore_override=True)
