"""The C++ headers, against the generated message, the real OpenCV and a fake ORB-SLAM3 library."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from feature_frontend import Config, Frontend

pytest.importorskip("feature_frontend_msgs.msg", reason="needs the messages; run `make test`")
OPENCV_INCLUDE = Path("/usr/include/opencv4")
if not (OPENCV_INCLUDE / "opencv2/core.hpp").exists():
    pytest.skip("needs OpenCV's headers: apt install libopencv-core-dev", allow_module_level=True)

TEST_DIRECTORY = Path(__file__).parent
FAKE_DIRECTORY = TEST_DIRECTORY / "fake_orb_slam3"
MESSAGE_ARRAYS = "keypoints", "scores", "binary_descriptors", "depths", "rays", "track_ids"


def list_ros_include_directories():
    prefixes = map(Path, os.environ["AMENT_PREFIX_PATH"].split(":"))
    return [directory for prefix in prefixes for directory in prefix.glob("include/*")]


def run_compiler(*arguments):
    system_directories = [OPENCV_INCLUDE, *list_ros_include_directories()]
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-D_GLIBCXX_ASSERTIONS", "-fPIC"]
    flags += [f"-I{TEST_DIRECTORY.parents[1] / 'msgs/include'}", f"-I{FAKE_DIRECTORY}"]
    flags += [f"-isystem{directory}" for directory in system_directories]
    subprocess.run(["c++", *flags, *arguments, "-lopencv_core"], check=True)


def format_message(**arrays):
    values = [12, 500_000_000, 640, 480]
    for name in MESSAGE_ARRAYS:
        array = np.ravel(arrays.get(name, []))
        values += [array.size, *array]
    return " ".join(map(str, values)) + "\n"


@pytest.fixture(scope="module")
def run_check(tmp_path_factory):
    directory = tmp_path_factory.mktemp("headers")
    run_compiler("-c", FAKE_DIRECTORY / "System.cpp", "-o", directory / "System.o")
    for variant, flags in (("default", []), ("symbolic", ["-Wl,-Bsymbolic-functions"])):
        (directory / variant).mkdir()
        library = directory / variant / "libfake.so"
        run_compiler("-shared", *flags, directory / "System.o", "-o", library)
    program = directory / "headers_check"
    source = TEST_DIRECTORY / "headers_check.cpp"
    run_compiler(source, "-fvisibility=hidden", f"-L{directory}/default", "-lfake", "-o", program)

    def run(mode, text, library_variant="default"):
        environment = {"LD_LIBRARY_PATH": str(directory / library_variant)}
        return subprocess.run(
            [program, mode], input=text, capture_output=True, text=True, env=environment
        )

    return run


def test_colcon_installs_the_headers_with_the_message():
    directories = list_ros_include_directories()
    assert any((path / "feature_frontend_msgs/orb_slam.hpp").exists() for path in directories)


@pytest.mark.parametrize("mode", ["monocular", "depths"])
def test_the_library_receives_our_features_from_its_own_extractor_call(run_check, frames, mode):
    depth = np.tile(np.linspace(1, 1.5, 640, dtype=np.float32), (480, 1))
    depth[:, 400:] = 0
    features = Frontend(Config(binary_descriptors=True)).process(frames[0], 1, depth=depth).features
    message = format_message(**{name: getattr(features, name) for name in MESSAGE_ARRAYS[:4]})
    rows = np.loadtxt(run_check(mode, message).stdout.splitlines())

    keypoints = features.keypoints
    inside = np.flatnonzero(((keypoints >= 16) & (keypoints < [623, 463])).all(1))
    assert 800 < len(inside) < len(keypoints)
    expected = np.c_[
        inside,
        keypoints[inside],
        np.nan_to_num(features.depths[inside]) * (mode == "depths"),
        np.tile([0, 0, 12.5], (len(inside), 1)),  # octave, angle, stamp
        features.binary_descriptors[inside],
    ]
    np.testing.assert_allclose(rows, expected, atol=1e-3)


def test_a_library_that_binds_its_own_extractor_is_reported(run_check):
    assert "-Bsymbolic" in run_check("monocular", format_message(), "symbolic").stderr


def test_rays_are_projected_into_the_virtual_camera_with_their_depths(run_check):
    # The last three are behind the camera, at 90° to its axis, and outside its field of view.
    points = np.array([[0, 0, 2], [4, -1, 2], [0.1, 0.1, -1], [1, 0, 0], [0, 3, 1]])
    message = format_message(
        keypoints=np.full((5, 2), 100),
        scores=np.ones(5),
        binary_descriptors=np.zeros((5, 32)),
        depths=[2, 3, 1, 1, 1],
        rays=points / np.linalg.norm(points, axis=1, keepdims=True),
    )
    rows = np.loadtxt(run_check("pinhole", message).stdout.splitlines())
    np.testing.assert_allclose(rows[:, :4], [[0, 400, 300, 2], [1, 700, 230, 3]], atol=1e-3)


def test_an_empty_frame_is_accepted_and_missing_fields_name_the_setting(run_check):
    empty = run_check("depths", format_message())
    assert (empty.returncode, empty.stdout) == (0, "")
    message = format_message(keypoints=[50, 50], scores=[1])
    assert "binary_descriptors:=true" in run_check("depths", message).stderr
    assert "calibration:=FILE" in run_check("pinhole", message).stderr


def test_the_selector_keeps_its_tracks_and_adds_only_isolated_unmasked_ones(run_check):
    # Track id: x. At most 3 are selected, new ones 10 px apart, and x >= 600 is masked.
    frames = [
        {1: 100, 2: 105, 3: 620, 4: 200, 5: 300, 6: 400},
        {6: 400, 7: 500, 5: 300, 4: 302, 1: 100},
        {8: 303, 5: 300, 4: 610, 7: 500},
        {},
        {9: 303, 5: 300},
    ]
    text = "".join(
        format_message(track_ids=list(frame), keypoints=[[x, 50] for x in frame.values()])
        for frame in frames
    )
    lines = run_check("select", text).stdout.splitlines()
    assert [line.strip() for line in lines] == ["1 4 5", "5 4 1", "5 7", "", "9"]
