"""A fake GPU: the CUDA runtime and TensorRT, with the real graphs run by ONNX Runtime on the CPU.

Like a device, it runs nothing until it is synchronized, so a missing wait gives wrong results.
"""

import ctypes
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
from cuda.bindings import runtime as real_cuda
from onnx import TensorProto, helper, numpy_helper

from feature_frontend.engines.onnxruntime import import_onnxruntime

OK = real_cuda.cudaError_t.cudaSuccess
DTYPES = {
    "tensor(float)": "float32",
    "tensor(int32)": "int32",
    "tensor(int64)": "int64",
    "tensor(uint8)": "uint8",
    "tensor(bool)": "bool",
}


def emulate_fp16(content):
    """A session that rounds every FP16 tensor to FP16. ONNX Runtime alone would keep FP32."""
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(content))
    graph, nodes = model.graph, []
    half = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT16}
    del graph.value_info[:]
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f4"), tensor.name)
            )
    for node in graph.node:
        nodes.append(node)
        for i, name in enumerate(node.output):
            if name in half:
                node.output[i] = f"{name}.exact"
                if node.op_type == "Cast":
                    node.attribute[0].i = TensorProto.FLOAT
                nodes += [
                    helper.make_node(
                        "Cast", [node.output[i]], [f"{name}.16"], to=TensorProto.FLOAT16
                    ),
                    helper.make_node("Identity", [f"{name}.16"], [f"{name}.kept"]),
                    helper.make_node("Cast", [f"{name}.kept"], [name], to=TensorProto.FLOAT),
                ]
    model.graph.CopyFrom(
        helper.make_graph(nodes, "emulated", graph.input, graph.output, graph.initializer)
    )
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(model.SerializeToString(), options), bool(half)


class FakeCudaRuntime:
    """`counts` holds the number of uploads, launches, downloads and synchronizations."""

    cudaStreamNonBlocking = real_cuda.cudaStreamNonBlocking
    cudaMemcpyKind = real_cuda.cudaMemcpyKind
    cudaStreamCaptureMode = real_cuda.cudaStreamCaptureMode

    def __init__(self):
        self.live, self.queue, self.capturing = {}, [], None
        self.counts, self.transferred_bytes = Counter(), Counter()

    def _register(self, resource_type, content):
        handle = content.ctypes.data if isinstance(content, np.ndarray) else id(content)
        self.live[handle] = resource_type, content
        return OK, handle

    def _allocate(self, resource_type, size):
        memory = np.full(size + 256, 0xFF, np.uint8)  # NaN, as stale memory may be.
        return self._register(resource_type, memory[-memory.ctypes.data % 256 :][:size])

    def _free(self, resource_type, handle):
        assert self.live.pop(handle)[0] == resource_type
        return (OK,)

    def get_resource(self, resource_type, handle):
        assert self.live[handle][0] == resource_type
        return self.live[handle][1]

    def get_memory(self, resource_type, address, size):
        """The bytes at an address, which must lie inside one live allocation."""
        (memory,) = (
            content[address - start :][:size]
            for start, (found_type, content) in list(self.live.items())
            if found_type == resource_type and start <= address <= start + content.size - size
        )
        return memory

    def get_tensor(self, address, tensor):
        dtype = np.dtype(DTYPES[tensor.type])
        assert address % 256 == 0
        memory = self.get_memory("device", address, math.prod(tensor.shape) * dtype.itemsize)
        return memory.view(dtype).reshape(tensor.shape)

    def enqueue(self, stream, work):
        self.get_resource("stream", stream)
        (self.queue if self.capturing is None else self.capturing).append(work)
        return (OK,)

    def enqueue_inference(self, stream, session, addresses, transform=lambda name, values: values):
        def run():
            inputs = {t.name: self.get_tensor(addresses[t.name], t) for t in session.get_inputs()}
            for tensor, values in zip(session.get_outputs(), session.run(None, inputs)):
                self.get_tensor(addresses[tensor.name], tensor)[...] = transform(
                    tensor.name, values
                )

        return self.enqueue(stream, run)

    def cudaGetDeviceCount(self):
        return OK, 1

    def cudaGetDeviceProperties(self, device):
        return OK, SimpleNamespace(name=b"Fake GPU\0\0", major=8, minor=7)

    def cudaStreamCreateWithFlags(self, flags):
        return self._register("stream", object())

    def cudaMalloc(self, size):
        return self._allocate("device", size)

    def cudaMallocHost(self, size):
        return self._allocate("pinned", size)

    def cudaStreamDestroy(self, stream):
        self.queue.clear()
        return self._free("stream", stream)

    def cudaFree(self, address):
        return self._free("device", address)

    def cudaFreeHost(self, address):
        return self._free("pinned", address)

    def cudaGraphDestroy(self, graph):
        return self._free("graph", graph)

    def cudaGraphExecDestroy(self, executable):
        return self._free("executable", executable)

    def cudaMemsetAsync(self, address, value, count, stream):
        memory = self.get_memory("device", address, count)
        return self.enqueue(stream, lambda: memory.fill(value))

    def cudaMemcpyAsync(self, target, source, count, kind, stream):
        is_upload = kind == self.cudaMemcpyKind.cudaMemcpyHostToDevice
        self.get_memory("device", target if is_upload else source, count)
        self.get_memory("pinned", source if is_upload else target, count)
        direction = "uploads" if is_upload else "downloads"
        self.counts[direction] += 1
        self.transferred_bytes[direction] += count
        return self.enqueue(stream, lambda: ctypes.memmove(target, source, count))

    def cudaStreamSynchronize(self, stream):
        assert self.capturing is None
        self.counts["synchronizations"] += 1
        while self.queue:
            self.queue.pop(0)()
        return (OK,)

    def cudaStreamBeginCapture(self, stream, mode):
        self.capturing = []
        return (OK,)

    def cudaStreamEndCapture(self, stream):
        captured, self.capturing = self.capturing, None
        return self._register("graph", captured)

    def cudaGraphInstantiate(self, graph, flags):
        return self._register("executable", list(self.get_resource("graph", graph)))

    def cudaGraphLaunch(self, executable, stream):
        self.counts["launches"] += 1
        works = self.get_resource("executable", executable)
        return self.enqueue(stream, lambda: [work() for work in works])


class CallRecorder:
    """Records the argument types of every call, under TensorRT's own class and method names."""

    def __init__(self, calls, class_name, **methods):
        self.__dict__.update(calls=calls, class_name=class_name, methods=methods)

    def __getattr__(self, name):
        def call(*arguments):
            argument_types = tuple(
                a.class_name if isinstance(a, CallRecorder) else type(a).__name__ for a in arguments
            )
            self.calls[f"{self.class_name}.{name}", argument_types] += 1
            return self.methods[name](*arguments)

        return call if callable(self.methods[name]) else self.methods[name]


class FakeTensorRt:
    """The module `tensorrt`, or `tensorrt_rtx` if that is its `module_name`."""

    __version__ = "10.3.0"
    NetworkDefinitionCreationFlag = SimpleNamespace(STRONGLY_TYPED=1)

    def __init__(self, cuda, module_name="tensorrt"):
        self.__name__, self.cuda, self.calls = module_name, cuda, Counter()
        self.corrupt_output = lambda name, values, is_half: values
        self.stale_plan_count = self.compilation_count = 0
        self.BuilderFlag = SimpleNamespace(TF32=self._record("BuilderFlag"))
        self.ComputeCapability = SimpleNamespace(CURRENT=self._record("ComputeCapability"))
        self.Logger = self._define_class("Logger", lambda severity: {})
        self.Logger.ERROR = self._record("Severity")
        self.Builder = self._define_class("Builder", self._create_builder)
        self.OnnxParser = self._define_class("OnnxParser", self._create_parser)
        self.Runtime = self._define_class(
            "Runtime", lambda logger: {"deserialize_cuda_engine": self._create_engine}
        )

    def count_calls(self, method):
        return sum(count for (name, _), count in self.calls.items() if name.endswith(method))

    def _record(self, class_name, **methods):
        return CallRecorder(self.calls, class_name, **methods)

    def _define_class(self, class_name, get_methods):
        def construct(*arguments):
            return self._record(class_name, **get_methods(*arguments))

        return self._record(class_name, construct=construct).construct

    def _create_builder(self, logger):
        return {
            "create_network": lambda flags: self._record("INetworkDefinition", flags=flags),
            "create_builder_config": lambda: self._record(
                "IBuilderConfig", clear_flag=id, set_compute_capability=lambda target, index: True
            ),
            "build_serialized_network": lambda network, config: network.flags == 2 and network.onnx,
        }

    def _create_parser(self, network, logger):
        return {"parse": lambda content: network.methods.setdefault("onnx", content)}

    def _create_engine(self, plan):
        if self.stale_plan_count:
            self.stale_plan_count -= 1
            return None
        return self._record(
            "ICudaEngine",
            create_runtime_config=self._create_runtime_config,
            create_execution_context=lambda *config: self._create_context(plan, *config),
        )

    def _create_runtime_config(self):
        kernels = bytearray()
        kernel_cache = self._record(
            "IRuntimeCache", serialize=lambda: kernels, deserialize=kernels.extend
        )
        return self._record(
            "IRuntimeConfig",
            kernels=kernels,
            create_runtime_cache=lambda: kernel_cache,
            set_runtime_cache=id,
        )

    def _create_context(self, plan, runtime_config=None):
        if runtime_config and not runtime_config.kernels:
            self.compilation_count += 1
            runtime_config.kernels.extend(b"kernels")
        (session, is_half), addresses = emulate_fp16(plan), {}

        def execute(stream):
            return self.cuda.enqueue_inference(
                stream, session, addresses, lambda *output: self.corrupt_output(*output, is_half)
            )

        return self._record(
            "IExecutionContext", set_tensor_address=addresses.setdefault, execute_async_v3=execute
        )


class FakeCudaInferenceSession:
    """`onnxruntime.InferenceSession` with the CUDA provider, on the caller's stream."""

    def __init__(self, cuda, session, providers):
        self.cuda, self.session, self.options = cuda, session, providers[0][1]

    def get_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def io_binding(self):
        addresses = {}

        def bind(name, device, device_id, dtype, shape, address):
            assert device == "cuda"
            addresses[name] = address

        return SimpleNamespace(addresses=addresses, bind_input=bind, bind_output=bind)

    def run_with_iobinding(self, binding, run_options):
        stream = int(self.options["user_compute_stream"])
        self.cuda.enqueue_inference(stream, self.session, binding.addresses)
        self.cuda.counts["launches"] += int(self.options.get("enable_cuda_graph", 0))
