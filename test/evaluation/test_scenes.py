import numpy as np
import pytest
from rig_helpers import (
    BODY_POSES,
    format_kalibr,
    format_ros,
    make_transform,
    to_quaternion,
    write_euroc,
    write_files,
)

from feature_frontend.evaluation.scenes import find_scenes

MS = 10**6


def make_body_pose(time_ms):
    return make_transform([0.2, 0, time_ms / 1000], [time_ms / 100, 1, 2])


@pytest.mark.parametrize("layout", ["euroc", "tum-vi"])
def test_body_poses_are_interpolated_and_moved_to_the_camera(tmp_path, layout):
    sequence = write_euroc(tmp_path / "sequence", [50 * MS, 103 * MS, 200 * MS, 300 * MS])
    text = "#timestamp, x, y, z, qw, qx, qy, qz, vx\n"
    for index, time_ms in enumerate(range(100, 210, 10)):
        x, y, z, w = np.multiply(to_quaternion(pose := make_body_pose(time_ms)), (-1) ** index)
        text += ",".join(map(str, [time_ms * MS, *pose[:3, 3], w, x, y, z, 0])) + "\n"
    if layout == "euroc":
        write_files(sequence, {"mav0/state_groundtruth_estimate0/data.csv": text})
    else:
        for path in sequence.glob("mav0/*/sensor.yaml"):
            path.unlink()
        write_files(sequence, {"mav0/mocap0/data.csv": text, "dso/camchain.yaml": format_kalibr()})
    for path in (tmp_path, sequence):
        (scene,) = find_scenes(path)
        assert [frame.stamp_ns // MS for frame in scene.sensor_frames] == [103, 200]
        expected = [make_body_pose(time_ms) @ BODY_POSES[0] for time_ms in (103, 200)]
        np.testing.assert_allclose(scene.poses, expected, atol=1e-5)


def test_pairs_keep_their_frames_when_one_has_no_pose(tmp_path):
    files = {
        "rgb.txt": "1 a.png\n2 b.png\n3 c.png\n",
        "groundtruth.txt": "2 0 0 0 0 0 0 1\n3 1 0 0 0 0 0 1\n",
        "camera.yaml": format_ros(0),
        "pairs.txt": "near 0 1\nnear 1 2\n",
        "wide_pairs.txt": "wide 2 1\n",
    }
    write_files(tmp_path, files)
    assert find_scenes(tmp_path)[0].pairs == [("near", 0, 1), ("wide", 1, 0)]
