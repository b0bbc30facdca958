"""A node's status for `/diagnostics`, and the package's log in the ROS log."""

import logging
from collections.abc import Mapping, Sequence

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue
from rclpy.node import Node

STATUS_LEVELS = {
    logging.INFO: DiagnosticStatus.OK,
    logging.WARNING: DiagnosticStatus.WARN,
    logging.ERROR: DiagnosticStatus.ERROR,
}


class RosLogHandler(logging.Handler):
    """Forwards Python log records to a node's logger."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        """Log the record at the corresponding ROS severity."""
        # rclpy allows only one severity for each line of code that logs.
        if record.levelno >= logging.ERROR:
            self._logger.error(self.format(record))
        elif record.levelno >= logging.WARNING:
            self._logger.warning(self.format(record))
        elif record.levelno >= logging.INFO:
            self._logger.info(self.format(record))
        else:
            self._logger.debug(self.format(record))


def make_status(
    state: str,
    problems: Sequence[tuple[int, str]],
    values: Mapping[str, object],
    hardware_id: str = "",
) -> DiagnosticStatus:
    """Build a status at the level of the most severe problem.

    Args:
        state: The status message when there is no problem.
        problems: Each active diagnostic's `logging` level and message.
        values: Measurements and counters, by name.
        hardware_id: What the node runs on.
    """
    return DiagnosticStatus(
        level=STATUS_LEVELS[max((level for level, _ in problems), default=logging.INFO)],
        message=" | ".join(message for _, message in problems) or state,
        hardware_id=hardware_id,
        values=[
            KeyValue(key=key, value=str(value)) for key, value in {"state": state, **values}.items()
        ],
    )
