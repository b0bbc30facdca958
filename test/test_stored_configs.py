"""Configuration files that users stored with an earlier release keep their meaning."""

import yaml
from helpers import ROOT

from feature_frontend import Config
from feature_frontend.config import NodeSettings, read_settings, select_settings

# Every setting of the first release that has a second valid value, each away from its default.
FIRST_RELEASE_SETTINGS = {
    "preset": "accurate",
    "extractor": "r2d2",
    "matcher": "superglue",
    "engine": "onnxruntime",
    "precision": "fp32",
    "threads": 3,
    "max_keypoints": 700,
    "working_pixels": 300_000,
    "min_confidence": 0.7,
    "keyframe_overlap": 0.8,
    "keyframe_parallax": 0.2,
    "calibration": "/robot/camera.yaml",
    "mask": "/robot/mask.png",
    "normals": True,
    "sensor": "stereo",
    "stereo_baseline_m": 0.11,
    "binary_descriptors": True,
    "kept_keyframes": 50,
    "vocabulary": "/robot/vocabulary.txt",
    "imu": True,
    "imu_rotation": "0 0 0 1",
    "imu_time_offset_s": 0.01,
    "frames": "every",
    "backend": "vins_fusion",
    "bag": "/robot/recording",
    "bag_image_topic": "/left",
    "bag_partner_topic": "/right",
    "bag_imu_topic": "/imu0",
    "bag_rate": 2.0,
    "bag_subscribers": 1,
}


def test_default_file_of_the_first_release_loads_with_its_values():
    path = ROOT / "test/data/first_release_config.yaml"
    stored = yaml.safe_load(path.read_text())["/**"]["ros__parameters"]
    assert Config.load(path).model_dump(include=set(stored)) == stored


def test_every_setting_of_the_first_release_keeps_its_name_and_value(tmp_path):
    path = tmp_path / "robot.yaml"
    path.write_text(yaml.safe_dump({"/**": {"ros__parameters": FIRST_RELEASE_SETTINGS}}))
    node_settings = select_settings(NodeSettings, read_settings(path))
    loaded = Config.load(path).model_dump() | node_settings.model_dump()
    assert {name: loaded[name] for name in FIRST_RELEASE_SETTINGS} == FIRST_RELEASE_SETTINGS
