"""What the package's nodes share: logging, settings, QoS overrides and the process's main loop."""

import copy
import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSPolicyKind, QoSProfile
from rclpy.qos_overriding_options import QoSOverridingOptions
from rclpy.signals import SignalHandlerOptions
from tf2_msgs.msg import TFMessage

from feature_frontend.config import describe_unknown_setting
from feature_frontend.errors import EngineError, InputError
from feature_frontend.ros import parameters
from feature_frontend.ros.diagnostics import RosLogHandler

try:
    from rclpy.event_handler import PublisherEventCallbacks, SubscriptionEventCallbacks
except ImportError:  # Humble
    from rclpy.qos_event import PublisherEventCallbacks, SubscriptionEventCallbacks

log = logging.getLogger(__name__)

DIAGNOSTICS_PERIOD_S = 1.0
SPIN_TIMEOUT_S = 0.25
EVENT_CALLBACK_CLASSES = {
    "publisher": PublisherEventCallbacks,
    "subscription": SubscriptionEventCallbacks,
}
QOS_POLICIES = {policy.name.lower(): policy for policy in QoSPolicyKind.__members__.values()}


def make_latched_qos(depth: int = 1) -> QoSProfile:
    """Return a profile under which late subscribers receive the last `depth` messages."""
    return QoSProfile(depth=depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class BaseNode(Node):
    """A node whose every publisher and subscription honors the `qos_overrides` parameters.

    Attributes:
        given_settings: The settings from the `config` file and the parameters, not yet validated.
        stop_requested: Setting it ends the process with `exit_status`.
    """

    def __init__(self, name: str) -> None:
        # Declared as given, so that a misspelled setting is seen and rejected.
        Node.__init__(self, name, automatically_declare_parameters_from_overrides=True)
        package_log = logging.getLogger("feature_frontend")
        package_log.addHandler(RosLogHandler(self))
        package_log.setLevel(int(self.get_logger().get_effective_level()))
        self.given_settings = parameters.collect_settings(self)
        self.stop_requested = threading.Event()
        self.exit_status = 0

    def create_publisher(
        self, message_type: type, topic: str, qos_profile: QoSProfile | int, **options: Any
    ) -> Any:
        """Create a publisher, as `Node.create_publisher` does, with the QoS overrides applied."""
        create = partial(super().create_publisher, message_type, topic, **options)
        return self._create_with_overrides(create, "publisher", topic, qos_profile)

    def create_subscription(
        self,
        message_type: type,
        topic: str,
        callback: Callable[[Any], None],
        qos_profile: QoSProfile | int,
        **options: Any,
    ) -> Any:
        """Create a subscription, as `Node.create_subscription` does, with the overrides applied."""
        create = partial(super().create_subscription, message_type, topic, callback, **options)
        return self._create_with_overrides(create, "subscription", topic, qos_profile)

    def create_steady_timer(self, period_s: float, callback: Callable[[], None]) -> Any:
        """Create a timer that also fires while simulated time stands still."""
        return self.create_timer(period_s, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def subscribe_to_static_transforms(self, callback: Callable[[Any], None]) -> None:
        """Call `callback` with each `TFMessage` on `/tf_static`, earlier ones included."""
        self.create_subscription(TFMessage, "/tf_static", callback, make_latched_qos(100))

    def publish_diagnostics(self, get_status: Callable[[], DiagnosticStatus]) -> None:
        """Publish `get_status()` on `/diagnostics` periodically, while there is a subscriber."""
        publisher = self.create_publisher(DiagnosticArray, "/diagnostics", 10)

        def publish_status() -> None:
            if publisher.get_subscription_count():
                message = DiagnosticArray(status=[get_status()])
                message.header.stamp = self.get_clock().now().to_msg()
                message.status[0].name = self.get_fully_qualified_name()
                publisher.publish(message)

        self.create_steady_timer(DIAGNOSTICS_PERIOD_S, publish_status)

    def start_thread(self, target: Callable[[], None]) -> None:
        """Run `target` in a thread. An exception in it is logged and ends the process."""

        def run_target() -> None:
            try:
                target()
            except Exception as error:
                if not self.stop_requested.is_set():  # Otherwise its publishers were destroyed.
                    is_expected = isinstance(error, InputError | EngineError)
                    log.error("error: %s", error, exc_info=not is_expected)
                    self.exit_status = 1
                    self.stop_requested.set()

        threading.Thread(target=run_target, daemon=True).start()

    def _create_with_overrides(
        self, create: Callable[..., Any], entity: str, topic: str, qos_profile: QoSProfile | int
    ) -> Any:
        # Only the policies that the user gave are declared. Declaring the others would pin the
        # reliability of subscriptions, which follows their publishers.
        prefix = f"qos_overrides.{self.resolve_topic_name(topic)}.{entity}"
        overrides = self.get_parameters_by_prefix(prefix)
        if not overrides:
            # rclpy's default event handlers slow every executor cycle. They only warn of
            # incompatible QoS, which subscriptions adapt to unless an override prevents it.
            event_callbacks = EVENT_CALLBACK_CLASSES[entity](use_default_callbacks=False)
            return create(qos_profile, event_callbacks=event_callbacks)
        for name in overrides.keys() - QOS_POLICIES.keys():
            raise InputError(f"{prefix}: {describe_unknown_setting(name, QOS_POLICIES)}")
        options = QoSOverridingOptions([QOS_POLICIES[name] for name in overrides])
        try:
            return create(copy.copy(qos_profile), qos_overriding_options=options)
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            values = {name: parameter.value for name, parameter in overrides.items()}
            raise InputError(f"{prefix} is {values}, which is invalid: {error}") from None


def run_node(create_node: Callable[[], BaseNode], arguments: list[str]) -> None:
    """Spin a node until it requests a stop or a signal arrives, and then exit the process."""
    rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
    node, executor = create_node(), SingleThreadedExecutor()
    executor.add_node(node)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: node.stop_requested.set())
    try:
        while not node.stop_requested.is_set():
            executor.spin_once(SPIN_TIMEOUT_S)
    except Exception as error:
        log.error("error: %s", error, exc_info=not isinstance(error, InputError | EngineError))
        node.exit_status = 1
        node.stop_requested.set()
    # A thread may be inside an engine build that takes minutes and cannot be interrupted, and the
    # interpreter cannot shut down cleanly under it. So leave the DDS domain, and then just exit.
    with suppress(Exception):
        node.destroy_node()
        rclpy.shutdown()
    os._exit(node.exit_status)
