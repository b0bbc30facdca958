"""A limit of one BLAS thread during a frame.

More threads would spin after each small matrix product and take CPU time from the engine.
"""

from contextlib import ContextDecorator
from functools import cache
from threading import Lock

from threadpoolctl import LibController, ThreadpoolController


class _SingleThreadLimit(ContextDecorator):
    """Calls the libraries directly, since `ThreadpoolController.limit` is slow for every frame."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._reference_count = 0
        self._original_counts: list[tuple[LibController, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                counts = ((library, library.get_num_threads()) for library in _find_libraries())
                self._original_counts = [(library, n) for library, n in counts if n and n > 1]
                for library, _ in self._original_counts:
                    library.set_num_threads(1)
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                for library, thread_count in self._original_counts:
                    library.set_num_threads(thread_count)


_limit = _SingleThreadLimit()


def single_threaded() -> _SingleThreadLimit:
    """Return a context manager or decorator that limits BLAS to one thread.

    The limit is process-wide, so the last of several concurrent blocks restores the setting.
    """
    return _limit


@cache
def _find_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers
