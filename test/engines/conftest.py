import os
import sys

import pytest

from feature_frontend.engines import cuda, selection


@pytest.fixture
def fake_cuda(monkeypatch):
    pytest.importorskip("cuda.bindings.runtime")
    pytest.importorskip("onnxruntime")
    from fake_gpu import FakeCudaRuntime

    runtime = FakeCudaRuntime()
    monkeypatch.setattr(cuda, "import_runtime", lambda: runtime)
    monkeypatch.setattr(selection, "has_driver", lambda: True)
    return runtime


@pytest.fixture
def install_tensorrt(fake_cuda, monkeypatch):
    """Makes a fake the only importable one of `tensorrt` and `tensorrt_rtx`."""
    from fake_gpu import FakeTensorRt

    def install(module_name, version):
        trt = FakeTensorRt(fake_cuda, module_name)
        trt.__version__ = f"{version}.{os.urandom(4).hex()}"  # Its own entries in the cache.
        for name in ("tensorrt", "tensorrt_rtx"):
            monkeypatch.setitem(sys.modules, name, trt if name == module_name else None)
        return trt

    return install


@pytest.fixture
def fake_tensorrt(install_tensorrt):
    return install_tensorrt("tensorrt", "10.3")


@pytest.fixture(scope="session")
def cropped_frames(frames):
    return [frame[:241, :323] for frame in frames[:6]]
