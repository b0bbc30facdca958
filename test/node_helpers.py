"""Utilities for tests of the nodes. Importing this module needs ROS."""

from contextlib import contextmanager

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from sensor_msgs.msg import CameraInfo

from feature_frontend.ros.client import FRONTEND_COMMAND, launch_node


class NodeMonitor:
    """Collects one node's `/diagnostics` statuses, and reads its log."""

    def __init__(self, client, name, log_path):
        self.statuses, self._client, self._log_path = [], client, log_path
        full_name = f"{client.node.get_namespace()}/{name}"
        client.node.create_subscription(
            DiagnosticArray,
            "/diagnostics",
            lambda array: self.statuses.extend(s for s in array.status if s.name == full_name),
            10,
        )

    def read_log(self):
        return self._log_path.read_text()

    def wait_for_status(self, text="", **expected_values):
        """Wait for a new status with `text` and `expected_values`; return all of its values."""
        self.statuses.clear()

        def find_values():
            for status in self.statuses:
                values = {pair.key: pair.value for pair in status.values}
                if text in status.message and expected_values.items() <= values.items():
                    return values | {"message": status.message}
            return None

        self._client.wait_until(find_values)
        return find_values()

    def wait_for_log(self, text):
        self._client.wait_until(lambda: text in self.read_log())


@contextmanager
def run_monitored_node(
    log_path, command=FRONTEND_COMMAND, ros_arguments=(), name="feature_frontend", **settings
):
    """Yield a client whose `monitor` attribute is the node's `NodeMonitor`."""
    with log_path.open("wb") as log, launch_node(settings, log, command, ros_arguments) as client:
        client.monitor = NodeMonitor(client, name, log_path)
        try:
            yield client
        finally:
            print(log_path.read_text())


def call_service(client, service_type, name, **request):
    service = client.node.create_client(service_type, name)
    client.wait_until(service.service_is_ready)
    future = service.call_async(service_type.Request(**request))
    client.wait_until(future.done)
    client.node.destroy_client(service)
    return future.result()


def set_parameter(client, name, value):
    change = Parameter(name, value=value).to_parameter_msg()
    service_name = "feature_frontend/set_parameters"
    return call_service(client, SetParameters, service_name, parameters=[change]).results[0]


def connect_publisher(client, message_type, topic, qos=100):
    publisher = client.node.create_publisher(message_type, topic, qos)
    client.wait_until(publisher.get_subscription_count)
    client.wait_for_discovery()
    return publisher


def collect_messages(client, message_type, topic, qos=100):
    """Return a list that grows by each message on `topic`."""
    messages = []
    client.node.create_subscription(message_type, topic, lambda m: messages.append(m), qos)
    return messages


def make_camera_info(width, height):
    matrix = [500.0, 0.0, width / 2 - 0.5, 0.0, 500.0, height / 2 - 0.5, 0.0, 0.0, 1.0]
    return CameraInfo(width=width, height=height, k=matrix)
