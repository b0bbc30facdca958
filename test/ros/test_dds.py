import os
from pathlib import Path

import pytest

from feature_frontend.ros.dds import set_fastdds_profile


@pytest.mark.parametrize(
    ("distro", "name"),
    [("kilted", "FASTDDS_DEFAULT_PROFILES_FILE"), ("jazzy", "FASTRTPS_DEFAULT_PROFILES_FILE")],
)
def test_our_dds_profile_is_used_only_where_the_user_has_none(monkeypatch, distro, name):
    monkeypatch.setattr(os, "environ", {name: "mine.xml"})
    set_fastdds_profile()
    assert os.environ == {name: "mine.xml"}
    monkeypatch.setattr(os, "environ", {"ROS_DISTRO": distro})
    set_fastdds_profile()
    assert Path(os.environ[name]).is_file()
