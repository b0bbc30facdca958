"""Errors that a user can fix. Each message is one line that gives the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An image, recording, setting, calibration, model or output path cannot be used."""


class EngineError(RuntimeError):
    """An engine is missing, or cannot build or run a graph."""


def get_install_hint(extra: str) -> str:
    """Return the command that adds an extra, whether a wheel or a checkout is installed."""
    return f"pip install 'feature_frontend[{extra}]'"


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Wrap imports that only the package extra named `extra` provides.

    Raises:
        InputError: A module is missing. The message gives the install command.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs {error.name}; install the `{extra}` extra: {get_install_hint(extra)}"
        ) from None


def format_error(error: BaseException) -> str:
    """Return the exception's message on one line, or its type's name if it has no message."""
    return " ".join(str(error).split()) or type(error).__name__
