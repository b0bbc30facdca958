import shutil
import subprocess
import sys
import zipfile

from helpers import ROOT


def test_the_wheel_runs_outside_the_checkout(tmp_path, room_directory):
    ignored = shutil.ignore_patterns(".*", "build", "demo", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source"],
        cwd=tmp_path,
        check=True,
    )
    shutil.rmtree(tmp_path / "source")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    program = f"""
import sys
sys.modules.update(torch=None, rclpy=None, safetensors=None, scipy=None)
import feature_frontend.cli.main as cli
assert cli.__file__.startswith("{tmp_path}")
sys.exit(cli.main(["run", "{room_directory}"]) or cli.main(["export", "--size=640x480", "--out=graphs"]))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path / "site", check=True)
    assert (tmp_path / "site/room_features/metadata.yaml").exists()
    assert (tmp_path / "site/feature_frontend/ros/fastdds.xml").exists()
    (data_directory,) = tmp_path.glob("site/*.data/data")
    for directory, source_pattern in {
        "share/feature_frontend/launch": "launch/*.py",
        "lib/feature_frontend": "scripts/*_node",
    }.items():
        installed = {path.name for path in (data_directory / directory).iterdir()}
        assert installed == {path.name for path in ROOT.glob(source_pattern)}
