"""Recent results and errors, for the log, `/diagnostics` and summaries."""

import logging
import math
import statistics
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from feature_frontend.results import Result

log = logging.getLogger(__name__)

DIAGNOSTIC_TTL_S = 3.0  # A diagnostic stays active this long after its last report.
LOG_INTERVAL_S = 10.0
TIMING_WINDOW_FRAMES = 100


@dataclass(frozen=True)
class Diagnostic:
    """The latest report of one kind of problem. Times are on the monotonic clock."""

    level: int  # Of `logging`.
    message: str
    reported_s: float
    logged_s: float


class _FrameTiming(NamedTuple):
    finished_s: float
    latency_s: float


class HealthMonitor:
    """Counts results and problems. It may be read from another thread.

    Attributes:
        counts: By diagnostic code and by state name; also `frames`, `keyframes` and `matches`.
        last: The latest result.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.last: Result | None = None
        self._diagnostics: dict[str, Diagnostic] = {}
        self._timings: deque[_FrameTiming] = deque(maxlen=TIMING_WINDOW_FRAMES)

    def report_diagnostic(self, code: str, message: str, level: int = logging.WARNING) -> None:
        """Count a problem, and log it at most every `LOG_INTERVAL_S`; at level INFO, only once."""
        self.counts[code] += 1
        now_s, previous = time.monotonic(), self._diagnostics.get(code)
        logged_s = previous.logged_s if previous else -math.inf
        if now_s - logged_s >= LOG_INTERVAL_S and (level > logging.INFO or not previous):
            log.log(level, "%s", message)
            logged_s = now_s
        self._diagnostics[code] = Diagnostic(level, message, now_s, logged_s)

    def record_result(self, result: Result, arrived_s: float) -> None:
        """Count a result whose image arrived at `arrived_s` on the monotonic clock."""
        self.last = result
        self.counts.update(
            frames=1, keyframes=int(result.is_keyframe), matches=len(result.matches.indices)
        )
        self.counts[result.state.name.lower()] += 1
        now_s = time.monotonic()
        self._timings.append(_FrameTiming(now_s, now_s - arrived_s))

    def get_message(self, code: str) -> str:
        """Return the latest message with that code, however old; empty if there is none."""
        return self._diagnostics[code].message if code in self._diagnostics else ""

    def get_active_diagnostics(self) -> list[Diagnostic]:
        """Return those reported within `DIAGNOSTIC_TTL_S`, the most severe first."""
        oldest_s = time.monotonic() - DIAGNOSTIC_TTL_S
        active = [d for d in list(self._diagnostics.values()) if d.reported_s > oldest_s]
        return sorted(active, key=lambda diagnostic: -diagnostic.level)

    def get_rate_and_latency(self) -> tuple[float, float]:
        """Return the recent frames per second, and the median seconds from arrival to result."""
        oldest_s = time.monotonic() - DIAGNOSTIC_TTL_S
        recent = [timing for timing in list(self._timings) if timing.finished_s > oldest_s]
        if not recent:
            return 0.0, 0.0
        span_s = recent[-1].finished_s - recent[0].finished_s
        rate_hz = (len(recent) - 1) / span_s if span_s else 0.0
        return rate_hz, statistics.median_high(timing.latency_s for timing in recent)
