"""TensorRT 10.3 to 11 and TensorRT for RTX, through the native API that they share."""

import logging
from collections.abc import Mapping
from functools import cache, partial
from importlib import import_module
from typing import Any

from feature_frontend.engines.base import Precision, StaticGraph
from feature_frontend.engines.cache import load_or_build
from feature_frontend.engines.cuda import describe_gpu
from feature_frontend.engines.cuda_session import CudaSession
from feature_frontend.errors import EngineError

log = logging.getLogger(__name__)

MIN_VERSION = 10, 3
RTX_MODULE = "tensorrt_rtx"


def import_tensorrt() -> Any:
    """Return the `tensorrt` module, or `tensorrt_rtx` where only that one is usable.

    Raises:
        EngineError: Neither is usable. The message gives the reason for `tensorrt`.
    """
    try:
        tensorrt = import_module("tensorrt")
    except ImportError as error:
        if "libnvdla_compiler" in str(error):  # Some JetPack 6 images lack it.
            message = f"{error}; run `sudo apt install nvidia-l4t-dla-compiler`"
        else:
            message = f"{error}; install JetPack's TensorRT, or the `tensorrt-rtx` extra"
    else:
        if tuple(map(int, tensorrt.__version__.split(".")[:2])) >= MIN_VERSION:
            return tensorrt
        message = f"TensorRT {tensorrt.__version__} is too old; install 10.3 or later"
    try:
        return import_module(RTX_MODULE)
    except ImportError:
        raise EngineError(message) from None


def describe_tensorrt(trt: Any) -> str:
    """Return the product name and version of a module from `import_tensorrt`."""
    return f"{'TensorRT for RTX' if _is_rtx(trt) else 'TensorRT'} {trt.__version__}"


def _is_rtx(trt: Any) -> bool:
    return bool(trt.__name__ == RTX_MODULE)


@cache
def _get_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so that one must outlive it."""
    return trt.Logger(trt.Logger.ERROR)


def build_plan(trt: Any, graph: StaticGraph, compute_capability: str = "SM86") -> bytes:
    """Build a serialized TensorRT engine.

    Args:
        trt: A module from `import_tensorrt`.
        graph: The graph, whose tensor types set each layer's precision.
        compute_capability: The target of TensorRT for RTX, which needs no GPU unless this is
            `CURRENT`. The full TensorRT always builds for the installed GPU.

    Raises:
        EngineError: TensorRT cannot parse or build the graph.
    """
    builder = trt.Builder(_get_logger(trt))
    # The flag's value differs between TensorRT 10 and 11.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _get_logger(trt))
    if not parser.parse(graph.onnx):
        errors = "; ".join(str(parser.get_error(i)) for i in range(parser.num_errors))
        raise EngineError(f"TensorRT cannot parse the graph: {errors}")
    builder_config = builder.create_builder_config()
    builder_config.clear_flag(trt.BuilderFlag.TF32)  # It would round coordinates as FP16 does.
    if _is_rtx(trt):
        builder_config.num_compute_capabilities = 1
        builder_config.set_compute_capability(getattr(trt.ComputeCapability, compute_capability), 0)
    plan = builder.build_serialized_network(network, builder_config)
    if plan is None:
        raise EngineError("TensorRT cannot build the graph; its own message is above")
    return bytes(plan)


class TensorRt:
    """The `tensorrt` engine. `threads` is unused."""

    precisions: tuple[Precision, ...] = "fp16", "fp32"

    def __init__(self, threads: int) -> None:
        gpu = describe_gpu()
        self.trt = import_tensorrt()
        self.description = f"{describe_tensorrt(self.trt)} on {gpu}"
        self.runtime = self.trt.Runtime(_get_logger(self.trt))

    def load_plan(self, stage: str, graph: StaticGraph, rebuild: bool = False) -> bytes:
        """Return the graph's serialized engine from the cache, building it if necessary."""

        def build() -> bytes:
            log.warning("building the TensorRT engine '%s', once; this can take minutes", stage)
            return build_plan(self.trt, graph, "CURRENT")

        return load_or_build(graph.onnx, self.description, build, rebuild)

    def create_context(self, stage: str, graph: StaticGraph) -> tuple[Any, object]:
        """Return an execution context for the graph, and an object that must outlive it."""
        # A plan can be stale in ways that its key does not show, after a driver update.
        for rebuild in (False, True):
            plan = self.load_plan(stage, graph, rebuild)
            if (engine := self.runtime.deserialize_cuda_engine(plan)) is not None:
                break
        else:
            raise EngineError(f"TensorRT cannot load the '{stage}' engine that it built")
        if _is_rtx(self.trt):
            return self._create_rtx_context(engine, plan)
        return _create_context(engine), engine

    def open(self, graphs: Mapping[str, StaticGraph]) -> "TensorRtSession":
        """Return a session for the graphs."""
        return TensorRtSession(self, graphs)

    def _create_rtx_context(self, engine: Any, plan: bytes) -> tuple[Any, object]:
        """TensorRT for RTX compiles kernels when it creates a context, so those are cached too."""
        runtime_config = engine.create_runtime_config()
        kernel_cache = runtime_config.create_runtime_cache()
        runtime_config.set_runtime_cache(kernel_cache)

        def compile_kernels() -> bytes:
            _create_context(engine, runtime_config)
            return bytes(kernel_cache.serialize())

        kernels = load_or_build(plan, (self.description, "kernels"), compile_kernels)
        kernel_cache.deserialize(kernels)
        return _create_context(engine, runtime_config), (engine, runtime_config, kernel_cache)


def _create_context(engine: Any, *arguments: object) -> Any:
    if (context := engine.create_execution_context(*arguments)) is None:
        raise EngineError(
            "TensorRT cannot create an execution context; its own message is above. "
            "If GPU memory is short, lower working_pixels"
        )
    return context


class TensorRtSession(CudaSession):
    """Runs each sequence of graphs as one captured CUDA graph."""

    def __init__(self, engine: TensorRt, graphs: Mapping[str, StaticGraph]) -> None:
        super().__init__(graphs)
        self._executables: dict[tuple[str, ...], Any] = {}
        self._contexts: dict[str, Any] = {}
        dependencies: list[object] = []
        # Released in reverse: captured graphs, contexts, their dependencies, device memory.
        self.stream.resources.callback(dependencies.clear)
        self.stream.resources.callback(self._contexts.clear)
        for stage, graph in graphs.items():
            self._contexts[stage], dependency = engine.create_context(stage, graph)
            dependencies.append(dependency)
            for name in graph.inputs | graph.outputs:
                if not self._contexts[stage].set_tensor_address(name, self.addresses[name]):
                    raise EngineError(f"the '{stage}' engine has no tensor '{name}'")

    def run(self, *graphs: str) -> None:
        """Enqueue the named graphs, in order."""
        if (executable := self._executables.get(graphs)) is not None:
            self.stream.launch(executable)
        else:  # TensorRT finishes its initialization in the first run, which cannot be captured.
            self._enqueue(graphs)
            self.synchronize()
            self._executables[graphs] = self.stream.capture(partial(self._enqueue, graphs))

    def _enqueue(self, graphs: tuple[str, ...]) -> None:
        for stage in graphs:
            if not self._contexts[stage].execute_async_v3(int(self.stream.handle)):
                raise EngineError(f"TensorRT cannot run the '{stage}' engine")
