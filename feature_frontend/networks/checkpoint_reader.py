"""Reads a PyTorch checkpoint without executing pickled code."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feature_frontend.errors import InputError
from feature_frontend.utils.files import read_bytes

STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "LongStorage": torch.int64,
}


def read_tensors(path: Path) -> dict[str, Any]:
    """Return the dictionary in a checkpoint.

    Raises:
        InputError: The file is corrupt, or holds objects other than containers and tensors.
    """
    content = read_bytes(path)
    file = io.BytesIO(content)
    try:
        if content.startswith(b"PK"):
            return dict(torch.load(file, map_location="cpu", weights_only=True))
        return dict(_read_legacy(file))
    except Exception:  # An unpickler raises any exception on corrupt input.
        raise InputError(
            f"{path} is corrupt, or holds more than weights; download it again"
        ) from None


def _read_legacy(file: io.BytesIO) -> Any:
    """Read the format before PyTorch 1.6: five pickles, then each storage's length and bytes.

    The official checkpoints have this format, and PyTorch's safe loader rejects them.
    """
    storages: dict[str, Tensor] = {}
    _magic, _version, _system, content, keys = (_Unpickler(file, storages).load() for _ in range(5))
    for key in keys:
        raw = storages.pop(key).view(torch.uint8).numpy()
        if len(file.read(8)) + file.readinto(raw) != 8 + len(raw):
            raise EOFError
    if storages:
        raise EOFError
    return content


class _Unpickler(pickle.Unpickler):
    """Builds containers and tensors, and nothing else. The storages are filled afterwards."""

    def __init__(self, file: io.BytesIO, storages: dict[str, Tensor]) -> None:
        super().__init__(file)
        self._storages, self._bytes_left = storages, len(file.getvalue())

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch" | "torch.cuda", _:
                return STORAGE_DTYPES[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, start, size, step, *_: storage.as_strided(size, step, start)
            case "collections", "OrderedDict":
                return OrderedDict
            case ("collections", "defaultdict") | ("__builtin__", "list"):  # Faster2D2's log.
                return lambda *_: {}
        raise pickle.UnpicklingError(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Tensor:
        _type_name, dtype, key, _device, count, view = identity
        if key not in self._storages:
            self._bytes_left -= count * dtype.itemsize
            if view or self._bytes_left < 0:
                raise pickle.UnpicklingError(key)
            self._storages[key] = torch.empty(count, dtype=dtype)
        return self._storages[key]
