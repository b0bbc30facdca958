"""Parameters and QoS overrides, on a node in this process that starts no engine."""

import logging

import pytest
import yaml

pytest.importorskip(
    "feature_frontend_msgs.msg", reason="needs ROS and the messages; run `make test`"
)

import rclpy
from rclpy.parameter import Parameter
from rclpy.qos import ReliabilityPolicy, qos_profile_sensor_data
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image

from feature_frontend.config import Config, NodeSettings, select_settings
from feature_frontend.ros import parameters
from feature_frontend.ros.base_node import BaseNode
from feature_frontend.ros.client import restrict_discovery_to_localhost
from feature_frontend.ros.node import resolve_detection

ROBOT_PARAMETERS = """
/**:
  ros__parameters: {baud_rate: 9600, laser_frame: laser, camera: {fps: 30}, threads: 1}
/front/feature_frontend:
  ros__parameters: {max_keypoints: 500}
/rear/feature_frontend:
  ros__parameters: {max_keypoints: 300, threads: 4}
"""


@pytest.fixture
def create_node(monkeypatch):
    restrict_discovery_to_localhost()
    package_log = logging.getLogger("feature_frontend")
    monkeypatch.setattr(package_log, "handlers", [])
    original_level = package_log.level

    def create(*arguments):
        rclpy.try_shutdown()
        arguments = ["--ros-args", "-r", "__ns:=/front", *map(str, arguments)]
        rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
        node = BaseNode("feature_frontend")
        for group in (Config, NodeSettings):
            parameters.declare_settings(node, select_settings(group, node.given_settings))
        parameters.handle_parameter_changes(node)
        return node

    yield create
    rclpy.try_shutdown()
    package_log.setLevel(original_level)


def get_values(node):
    return {name: entry.value for name, entry in node.get_parameters_by_prefix("").items()}


def make_file_arguments(route, path):
    return ("-p", f"config:={path}") if route == "config" else ("--params-file", path)


@pytest.mark.parametrize("route", ["config", "params-file"])
def test_parameters_of_other_nodes_are_ignored_but_a_misspelling_is_not(
    create_node, tmp_path, route
):
    path = tmp_path / "robot.yaml"
    path.write_text(ROBOT_PARAMETERS)
    values = get_values(create_node(*make_file_arguments(route, path)))
    assert (values["threads"], values["max_keypoints"]) == (1, 500) and "baud_rate" not in values
    path.write_text(ROBOT_PARAMETERS.replace("threads: 1", "treads: 1"))
    with pytest.raises(ValueError, match="did you mean 'threads'"):
        create_node(*make_file_arguments(route, path))


@pytest.mark.parametrize("route", ["config", "params-file"])
def test_the_node_accepts_its_own_parameter_dump(create_node, tmp_path, route):
    depth_name = "qos_overrides./front/Features.publisher.depth"
    node = create_node("-p", "preset:=fast", "-p", f"{depth_name}:=3")
    expected = get_values(node)
    changes = [Parameter(name, value=value) for name, value in expected.items()]
    writable = [change for change in changes if not node.describe_parameter(change.name).read_only]
    assert all(result.successful for result in node.set_parameters(writable))
    assert not node.set_parameters([Parameter(depth_name, value=4)])[0].successful

    dump = {name: value for name, value in expected.items() if name != depth_name}
    dump["qos_overrides"] = {"/front/Features": {"publisher": {"depth": 3}}}
    path = tmp_path / "dump.yaml"
    path.write_text(yaml.safe_dump({"/front/feature_frontend": {"ros__parameters": dump}}))
    assert get_values(create_node(*make_file_arguments(route, path))) | {"config": ""} == expected
    assert Config.load(path) == Config(preset="fast")


def test_qos_overrides_apply_to_remapped_topics(create_node):
    node = create_node(
        *("-r", "image:=/camera/image_raw"),
        *("-p", "qos_overrides./camera/image_raw.subscription.reliability:=reliable"),
        *("-p", "qos_overrides./front/debug_image.publisher.depth:=7"),
    )
    subscription = node.create_subscription(Image, "image", lambda _: None, qos_profile_sensor_data)
    assert subscription.qos_profile.reliability == ReliabilityPolicy.RELIABLE
    assert qos_profile_sensor_data.reliability == ReliabilityPolicy.BEST_EFFORT
    assert node.create_publisher(Image, "debug_image", 1).qos_profile.depth == 7


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("reliabilty:=reliable", "did you mean 'reliability'"),
        ("reliability:=lossless", "lossless.*invalid"),
        ("depth:=ten", "ten.*invalid"),
    ],
)
def test_an_invalid_qos_override_is_an_error(create_node, override, message):
    node = create_node("-p", f"qos_overrides./front/debug_image.publisher.{override}")
    with pytest.raises(ValueError, match=message):
        node.create_publisher(Image, "debug_image", 1)


@pytest.mark.parametrize(
    ("backend", "detection", "expected"),
    [
        ("rtabmap", "auto", "every_frame"),
        ("rtabmap", "on_demand", "on_demand"),
        ("vins_mono", "auto", "auto"),
    ],
)
def test_rtabmap_gets_detections_in_every_frame_by_default(backend, detection, expected):
    config = resolve_detection(Config(detection=detection), NodeSettings(backend=backend))
    assert config.detection == expected
