"""The CUDA runtime calls of the GPU engines: one stream, its memory and its captured graphs."""

import ctypes
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from feature_frontend.errors import EngineError, format_error


def has_driver() -> bool:
    """Return whether the NVIDIA driver's library loads."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def import_runtime() -> Any:
    """Return `cuda.bindings.runtime`, or raise `EngineError` if it is not installed."""
    try:
        from cuda.bindings import runtime
    except ImportError as error:
        raise EngineError(f"{error}; install the cuda-bindings for your CUDA version") from None
    return runtime


def call_checked(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call a CUDA binding and return its result, if it has one.

    Raises:
        EngineError: The binding returned a status other than `cudaSuccess`.
    """
    status, *results = function(*arguments)
    if int(status):
        raise EngineError(f"{function.__name__} returned {status.name}")
    return results[0] if results else None


def describe_gpu() -> str:
    """Return the first GPU's name and compute capability.

    Call this before TensorRT, which can crash without a GPU.

    Raises:
        EngineError: There is no GPU, no driver or no `cuda-bindings`.
    """
    cuda = import_runtime()
    try:
        if not call_checked(cuda.cudaGetDeviceCount):
            raise EngineError("no device")
        properties = call_checked(cuda.cudaGetDeviceProperties, 0)
    except RuntimeError as error:
        raise EngineError(
            f"no usable GPU ({format_error(error)[:80]}); check the NVIDIA driver"
        ) from None
    name = properties.name.split(b"\0")[0].decode()
    return f"{name} (sm_{properties.major}{properties.minor})"


class Stream:
    """A CUDA stream. Its resources are released in reverse order when it is garbage-collected.

    Attributes:
        handle: The `cudaStream_t`.
        resources: Takes further callbacks to run at that time.
    """

    def __init__(self) -> None:
        self.cuda = cuda = import_runtime()
        self.resources = ExitStack()
        weakref.finalize(self, self.resources.close)
        self.handle = call_checked(cuda.cudaStreamCreateWithFlags, cuda.cudaStreamNonBlocking)
        self.resources.callback(cuda.cudaStreamDestroy, self.handle)
        self._to_device = cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._to_host = cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost

    def allocate_device(self, byte_count: int) -> int:
        """Return the address of zero-filled device memory."""
        address = call_checked(self.cuda.cudaMalloc, byte_count)
        self.resources.callback(self.cuda.cudaFree, address)
        call_checked(self.cuda.cudaMemsetAsync, address, 0, byte_count, self.handle)
        return int(address)

    def allocate_pinned(self, byte_count: int) -> np.ndarray:
        """Return page-locked host memory as a uint8 array, which must not outlive the stream."""
        address = call_checked(self.cuda.cudaMallocHost, byte_count)
        self.resources.callback(self.cuda.cudaFreeHost, address)
        memory = (ctypes.c_byte * byte_count).from_address(int(address))
        return np.frombuffer(memoryview(memory), np.uint8)

    def upload(self, device_address: int, host_address: int, byte_count: int) -> None:
        """Enqueue a copy from pinned memory to the device."""
        copy = self.cuda.cudaMemcpyAsync
        call_checked(copy, device_address, host_address, byte_count, self._to_device, self.handle)

    def download(self, device_address: int, host_address: int, byte_count: int) -> None:
        """Enqueue a copy from the device to pinned memory."""
        copy = self.cuda.cudaMemcpyAsync
        call_checked(copy, host_address, device_address, byte_count, self._to_host, self.handle)

    def synchronize(self) -> None:
        """Block until all enqueued work has finished."""
        call_checked(self.cuda.cudaStreamSynchronize, self.handle)

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """Return an executable CUDA graph of what `enqueue` launches, without running it."""
        mode = self.cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        call_checked(self.cuda.cudaStreamBeginCapture, self.handle, mode)
        try:
            enqueue()
        finally:
            graph = call_checked(self.cuda.cudaStreamEndCapture, self.handle)
            self.resources.callback(self.cuda.cudaGraphDestroy, graph)
        executable = call_checked(self.cuda.cudaGraphInstantiate, graph, 0)
        self.resources.callback(self.cuda.cudaGraphExecDestroy, executable)
        return executable

    def launch(self, executable: Any) -> None:
        """Enqueue a graph that `capture` returned."""
        call_checked(self.cuda.cudaGraphLaunch, executable, self.handle)
