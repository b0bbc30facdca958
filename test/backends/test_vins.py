from dataclasses import replace

import numpy as np
import pytest
from helpers import STEP_NS, get_room_camera, process_images

from feature_frontend import State
from feature_frontend.backends import vins


@pytest.fixture(scope="module")
def results(_frontend, room, frames):
    _frontend.reset()
    _frontend.camera = get_room_camera(room)
    _frontend.process(frames[0], 0)
    return process_images(_frontend, frames[1:13])


def select_clouds(results, fusion=False, selector=None):
    selector = selector or vins.VinsTrackSelector(fusion)
    return {r.stamp_ns // STEP_NS: cloud for r in results if (cloud := selector.update(r))}


def test_rate_count_spread_and_values(results, room):
    clouds, camera = select_clouds(results), get_room_camera(room)
    assert list(clouds) == [2, 4, 6, 8, 10, 12]
    for cloud in clouds.values():
        assert list(cloud.channels) == ["id", "u", "v", "velocity_x", "velocity_y"]
        pixels = np.c_[cloud.channels["u"], cloud.channels["v"]]
        assert 120 <= len(pixels) == len(set(cloud.channels["id"])) <= 150
        assert np.sort(np.linalg.norm(pixels[:, None] - pixels, axis=2))[:, 1].min() > 24
        np.testing.assert_allclose(
            cloud.points * camera.focal_px + camera.centre_px, pixels, atol=1e-3
        )
    _, a, b = np.intersect1d(
        clouds[4].channels["id"], clouds[6].channels["id"], return_indices=True
    )
    velocity = np.c_[clouds[6].channels["velocity_x"], clouds[6].channels["velocity_y"]][b]
    assert len(a) > 110
    np.testing.assert_allclose(
        np.median((clouds[6].points[b] - clouds[4].points[a]) / 0.1 - velocity, 0), 0, atol=0.01
    )


def test_a_track_that_was_missing_from_one_message_gets_a_new_id(results):
    still = [replace(results[1], stamp_ns=(i + 1) * STEP_NS) for i in range(6)]
    first = select_clouds(still)[2]
    row = np.flatnonzero(still[0].features.keypoints[:, 0] == first.channels["u"][0])
    track_ids = still[3].track_ids.copy()
    track_ids[row] = -1
    still[3] = replace(still[3], track_ids=track_ids)
    # Only that one track, so that no neighbor replaces it.
    rays = np.full_like(still[0].features.rays, np.nan)
    rays[row] = still[0].features.rays[row]
    clouds = select_clouds([replace(r, features=replace(r.features, rays=rays)) for r in still])
    assert [cloud.channels["id"].tolist() for cloud in clouds.values()] == [[1], [], [2]]


def test_ids_stay_exact_in_float32(results):
    selector = vins.VinsTrackSelector(False)
    selector._next_id = 2**24 - 50
    for cloud in select_clouds(results, selector=selector).values():
        assert cloud.channels["id"].max() < 2**24
        assert len(set(cloud.channels["id"])) == len(cloud.points)


@pytest.mark.parametrize(
    "change", [{"state": State.LOST}, {"stamp_ns": 0}, {"stamp_ns": 9 * 10**9}]
)
def test_a_loss_or_a_jump_restarts_once_with_new_ids(results, change):
    selector = vins.VinsTrackSelector(False)
    before = select_clouds(results[:4], selector=selector)[4].channels["id"]
    broken = replace(results[4], **change)
    assert selector.needs_restart(broken) and selector.update(broken) is None
    assert not selector.needs_restart(broken)
    after = select_clouds(results[5:], selector=selector)
    assert after and all(cloud.channels["id"].min() > before.max() for cloud in after.values())


def test_fusion_gets_nine_channels_with_each_right_point_after_its_left(results):
    def stereo(features):
        pixels, rays = features.keypoints - np.float32([7, 0]), features.rays.copy()
        rays[::2] = np.nan
        return replace(features, right_keypoints=pixels, right_rays=rays)

    cloud = select_clouds([replace(r, features=stereo(r.features)) for r in results[:2]], True)[2]
    ids, cameras, u, *rest = cloud.channels.values()
    assert len(rest) == 6 and (np.diff(cameras) >= 0).all() and 40 < cameras.sum() < 110
    left = dict(zip(ids[cameras == 0], u[cameras == 0]))
    np.testing.assert_allclose([left[i] for i in ids[cameras == 1]], u[cameras == 1] + 7, atol=1e-3)


def test_no_calibration_is_named(results):
    with pytest.raises(ValueError, match="calibration"):
        select_clouds([replace(results[0], features=replace(results[0].features, rays=None))])
