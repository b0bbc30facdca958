"""Built graphs and engines on disk, keyed by all that they depend on."""

import fcntl
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from feature_frontend.utils import files
from feature_frontend.utils.files import write_atomically

log = logging.getLogger(__name__)

MAX_ENTRIES = 400  # About fifteen for each image size.
CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Return the directory of the cache, which may not exist yet."""
    return files.get_cache_directory() / "engines"


def load_or_build(
    source: bytes, settings: object, build: Callable[[], bytes], rebuild: bool = False
) -> bytes:
    """Return the result of `build`, built once among all processes.

    If the cache directory is unusable, this logs a warning and builds on every call.

    Args:
        source: The input of the build.
        settings: All else that the result depends on. Its `repr` is part of the key.
        build: Returns the content to store.
        rebuild: Ignore and replace a stored entry.
    """
    key = hashlib.sha256(source + repr(settings).encode()).hexdigest()[:32]
    path = get_cache_directory() / f"{key}.bin"
    if not rebuild and (content := _read_entry(path)) is not None:
        return content
    with ExitStack() as stack:
        with _tolerate_os_error():
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(open(path.with_name("lock"), "w")), fcntl.LOCK_EX)
        # Another process may have built it while this one waited for the lock.
        if not rebuild and (content := _read_entry(path)) is not None:
            return content
        content = build()
        with _tolerate_os_error():
            if path.exists():
                log.warning("%s is corrupt or stale; replacing it", path)
            write_atomically(path, hashlib.sha256(content).digest() + content)
            oldest_first = sorted(list_entries(), key=lambda entry: entry.stat().st_atime)
            for entry in oldest_first[:-MAX_ENTRIES]:
                entry.unlink()
    return content


def list_entries() -> list[Path]:
    """Return the files of the cache."""
    return list(get_cache_directory().glob("*.bin"))


def _read_entry(path: Path) -> bytes | None:
    """Return None if the entry is missing, unreadable or corrupt."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


@contextmanager
def _tolerate_os_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _warn_once(get_cache_directory(), error.strerror)


@cache
def _warn_once(directory: Path, reason: str | None) -> None:
    log.warning(
        "cannot write the cache %s (%s), so every start builds again; "
        "set XDG_CACHE_HOME to a writable directory",
        directory,
        reason,
    )
