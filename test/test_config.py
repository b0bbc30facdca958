import pytest
from helpers import ROOT

from feature_frontend import Config, Frontend
from feature_frontend.config import PRESETS, SETTING_FIELDS, read_settings

CLEAN = "max_keypoints: 500\nengine: openvino\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "MAX_KEYPOINTS: '500'\nEngine: OpenVINO # fastest\nmask:\n",
        "/**:\n  ros__parameters:\n    max_keypoints: 500\n    engine: openvino\n    frames: every\n    use_sim_time: true\n",
        "/**: {ros__parameters: {engine: openvino, max_keypoints: 99, mass: 4, odom_frame_id: o}}\n"
        "robot: {feature_frontend: {ros__parameters: {max_keypoints: 500}}}\n"
        "planner: {ros__parameters: {threads: 8}}",
        "/**: {ros__parameters: {engine: openvino}}\nrenamed: {ros__parameters: {max_keypoints: 500}}",
    ],
)
def test_files_as_users_save_them(tmp_path, text):
    (tmp_path / "a.yaml").write_bytes(text.encode())
    assert Config.load(tmp_path / "a.yaml") == Config(max_keypoints=500, engine="openvino")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"max_keypionts: 5", "did you mean 'max_keypoints'"),
        (b"/**: {ros__parameters: {max-keypoint: 5}}", "did you mean 'max_keypoints'"),
        (b"/**: {ros__parameters: {maks: a.png}}", "did you mean 'mask'"),
        (
            b"feature_frontend: {ros__parameters: {wheel_radius: 1}}",
            "unknown setting 'wheel_radius'",
        ),
        (b"a: {ros__parameters: {imu: true}}\nb: {ros__parameters: {imu: false}}", "for /a, /b"),
        (b"/**: {ros__parameters: max_keypoints:500}", "space after each colon"),
        (b"max_keypoints: 100000", "max_keypoints is 100000.*3840"),
        (b"max_keypoints:500", "space after each colon"),
        (b"threads: 1\nthreads: 2", "duplicate key"),
        (b"threads: 1\nTHREADS: 2", "sets 'threads' twice"),
        (b"min_confidence: .nan", "min_confidence"),
        (b"imu_rotation: [1, 2, 3]", "unit quaternion"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line_with_the_cause(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        Config.load(tmp_path / "a.yaml")
    assert "\n" not in str(caught.value)


def test_a_path_is_relative_to_its_file(tmp_path):
    (tmp_path / "mask.png").touch()
    (tmp_path / "a.yaml").write_text("mask: mask.png")
    assert Config.load(tmp_path / "a.yaml", threads=1) == Config(
        mask=tmp_path / "mask.png", threads=1
    )


def test_a_preset_works_with_the_default_file_and_a_given_value_overrides_it():
    fast = Config.load(ROOT / "config/default.yaml", preset="Fast")
    assert fast.working_pixels < Config().working_pixels
    assert Config(preset="fast", max_keypoints=1024) == fast.model_copy(
        update={"max_keypoints": 1024}
    )


def test_only_adjustable_settings_change_while_running():
    frontend = Frontend()
    frontend.configure(min_confidence=0.8)
    with pytest.raises(ValueError, match="max_keypoints is fixed at start"):
        frontend.configure(min_confidence=0.6, max_keypoints=100)
    assert frontend.config == Config(min_confidence=0.8)


def test_the_default_file_and_the_reference_page_follow_the_declarations():
    written = read_settings(ROOT / "config/default.yaml")
    assert written == Config().model_dump(exclude=set(PRESETS["fast"]))
    page = (ROOT / "docs/parameters.md").read_text()
    for name, field in SETTING_FIELDS.items():
        assert f"| `{name}` |" in page and field.description in page, (
            "run scripts/write_reference.py"
        )
