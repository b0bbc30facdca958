"""Library settings for this package's own processes. A program that imports it keeps its own."""

import os


def limit_library_threads() -> None:
    """Give OpenBLAS and OpenCV one thread each. Call this before numpy is imported.

    On arrays this small, more threads only take CPU time from the engine.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # Each error gets our own message instead.
