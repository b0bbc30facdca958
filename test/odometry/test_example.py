import runpy
import sys

import pytest
from helpers import ROOT

pytest.importorskip("gtsam")
from evo.core import metrics
from evo.tools.file_interface import read_tum_trajectory_file


def test_the_example_is_most_accurate_with_learned_tracks(room_directory, tmp_path, monkeypatch):
    ground_truth, errors_m = read_tum_trajectory_file(room_directory / "groundtruth.txt"), {}
    for name in ("learned", "orb", "klt"):
        output_path = tmp_path / f"{name}.txt"
        arguments = [str(room_directory), "--frontend", name, "--out", str(output_path)]
        monkeypatch.setattr(sys, "argv", ["odometry.py", *arguments])
        runpy.run_path(str(ROOT / "examples/odometry.py"), run_name="__main__")
        estimated, error = read_tum_trajectory_file(output_path), metrics.APE()
        assert estimated.timestamps.tolist() == ground_truth.timestamps.tolist()
        estimated.align(ground_truth, correct_scale=True)
        error.process_data((ground_truth, estimated))
        errors_m[name] = error.get_statistic(metrics.StatisticsType.rmse)
    assert errors_m["learned"] == min(errors_m.values()) < 0.002
    assert max(errors_m.values()) < 0.03
