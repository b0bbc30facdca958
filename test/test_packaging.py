from runpy import run_path
from xml.etree import ElementTree

import pytest
from helpers import ROOT

from feature_frontend import __version__


@pytest.mark.parametrize("manifest", ["package.xml", "msgs/package.xml"])
def test_ros_manifests_have_the_package_version(manifest):
    assert ElementTree.parse(ROOT / manifest).findtext("version") == __version__


@pytest.mark.parametrize(
    ("cuda_major", "machine", "has_tensorrt", "expected"),
    [
        (0, "x86_64", False, []),
        (11, "x86_64", False, []),
        (12, "x86_64", False, ["cuda-bindings>=12.8,<12.9", "tensorrt-rtx-cu12"]),
        (14, "x86_64", False, ["cuda-bindings>=13,<14", "tensorrt-rtx-cu13"]),
        (13, "x86_64", True, ["cuda-bindings>=13,<14"]),
        (12, "aarch64", False, ["cuda-bindings>=12.8,<12.9"]),
    ],
)
def test_the_gpu_engine_suits_the_driver(cuda_major, machine, has_tensorrt, expected):
    script = run_path(str(ROOT / "scripts/install_gpu_engine.py"))
    assert script["select_requirements"](cuda_major, machine, has_tensorrt) == expected
