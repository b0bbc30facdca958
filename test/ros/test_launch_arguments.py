import pytest

from feature_frontend.ros.launch_arguments import (
    FRONTEND_FIELDS,
    describe_frontend_node,
    describe_odometry_nodes,
    parse_launch_settings,
    reject_unknown_arguments,
)


def test_topics_become_remappings_and_only_given_settings_become_parameters():
    arguments = dict.fromkeys(FRONTEND_FIELDS, "") | {
        "image_topic": "/left/image_raw/compressed",
        "partner_topic": "/right/image_raw",
        "bag_partner_topic": "/recorded",
        "max_keypoints": "500",
        "name": "front",
    }
    node = describe_frontend_node(arguments)
    assert node.name == "front" and node.parameters == {
        "max_keypoints": "500",
        "bag_image_topic": "/left/image_raw/compressed",
        "bag_partner_topic": "/recorded",
    }
    remappings = dict(node.remappings)
    assert remappings["camera_info"] == "/left/camera_info"
    assert remappings["right/image"] == "/right/image_raw"
    assert remappings["right/camera_info"] == "/right/camera_info"


def test_the_odometry_node_shares_the_imu_topic_and_the_replay_waits_for_it(tmp_path):
    arguments = {"name": "front", "imu": "true", "imu_topic": "/imu0", "base_frame": "body"}
    frontend, odometry = describe_odometry_nodes(arguments)
    assert frontend.parameters["bag_subscribers"] == "1" and "base_frame" not in frontend.parameters
    assert odometry.name == "front_odometry" and odometry.remappings == [("imu", "/imu0")]
    assert odometry.parameters == {"imu": "true", "base_frame": "body"}
    (tmp_path / "robot.yaml").write_text("bag_subscribers: 2")
    frontend, _ = describe_odometry_nodes({"config": str(tmp_path / "robot.yaml")})
    assert "bag_subscribers" not in frontend.parameters


def test_launch_arguments_are_validated():
    settings = parse_launch_settings({"respawn": "True", "log_level": "WARN", "rviz": ""})
    assert (settings.respawn, settings.log_level, settings.rviz) == (True, "warn", False)
    with pytest.raises(ValueError, match="use_sim_time is 'ture'"):
        parse_launch_settings({"use_sim_time": "ture"})


def test_an_unknown_argument_is_rejected_unless_another_file_includes_this_one():
    command_line = ["ros2", "launch", "feature_frontend", "frontend.launch.py", "rvis:=true"]
    with pytest.raises(ValueError, match="did you mean 'rviz'"):
        reject_unknown_arguments(command_line, "frontend.launch.py", FRONTEND_FIELDS)
    command_line[3] = "my_frontend.launch.py"
    reject_unknown_arguments(command_line, "frontend.launch.py", FRONTEND_FIELDS)
