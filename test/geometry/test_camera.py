"""Each camera model against its defining library or paper, in both directions."""

import cv2
import numpy as np
import pytest

from feature_frontend import Camera

SIZE, FOCAL_PX, CENTER_PX = (640, 480), (400, 410), (320, 240)
MATRIX = np.array([[400.0, 0, 320], [0, 410, 240], [0, 0, 1]])
RADTAN = -0.2, 0.05, 0.001, -0.002
RATIONAL = *RADTAN, 0.01, 0.1, 0.02, 0.003
THIN_PRISM = *RATIONAL, 0.002, -0.001, -0.003, 0.0005
ZERO = np.zeros(3)


def sample_rays(max_angle_deg):
    rng = np.random.default_rng(0)
    angles, azimuths = np.radians(rng.uniform([0, 0], [max_angle_deg, 360], (500, 2))).T
    angles[0] = 0
    sines = np.sin(angles)
    return np.c_[sines * np.cos(azimuths), sines * np.sin(azimuths), np.cos(angles)]


def assert_agreement(camera, rays, expected_px):
    np.testing.assert_allclose(camera.project(rays), expected_px, atol=1e-6)
    np.testing.assert_allclose(camera.project(2.5 * rays), expected_px, atol=1e-6)
    np.testing.assert_allclose(camera.unproject(expected_px), rays, atol=0.005 / FOCAL_PX[0])


@pytest.mark.parametrize(
    "distortion", [(0, 0, 0, 0), RADTAN, RATIONAL, THIN_PRISM, (*THIN_PRISM, 0.02, -0.03)]
)
def test_pinhole_models_agree_with_opencv(distortion):
    rays = sample_rays(48)
    expected_px = cv2.projectPoints(rays, ZERO, ZERO, MATRIX, np.array(distortion, float))[0]
    assert_agreement(
        Camera(SIZE, FOCAL_PX, CENTER_PX, "plumb_bob", distortion), rays, expected_px[:, 0]
    )


def test_equidistant_agrees_with_opencv():
    rays, distortion = sample_rays(85), np.array([0.02, -0.01, 0.003, 0.001])
    expected_px = cv2.fisheye.projectPoints(rays[None], ZERO, ZERO, MATRIX, distortion)[0][0]
    assert_agreement(
        Camera(SIZE, FOCAL_PX, CENTER_PX, "equidistant", distortion), rays, expected_px
    )


@pytest.mark.parametrize("xi", [0.9, 1.7])
def test_mei_is_a_pinhole_behind_the_unit_sphere(xi):
    rays = sample_rays(95)
    shifted = rays + np.array([0, 0, xi])
    expected_px = cv2.projectPoints(shifted, ZERO, ZERO, MATRIX, np.array(RADTAN))[0][:, 0]
    assert_agreement(Camera(SIZE, FOCAL_PX, CENTER_PX, "mei", RADTAN, xi), rays, expected_px)


@pytest.mark.parametrize(("xi", "alpha"), [(-0.17, 0.59), (0.3, 0.4)])
def test_double_sphere_agrees_with_the_paper(xi, alpha):
    """Usenko et al. 2018, equations 40 to 42."""
    x, y, z = (rays := sample_rays(100)).T
    d1 = np.sqrt(x**2 + y**2 + z**2)
    d2 = np.sqrt(x**2 + y**2 + (xi * d1 + z) ** 2)
    denominator = alpha * d2 + (1 - alpha) * (xi * d1 + z)
    expected_px = np.c_[x, y] / denominator[:, None] * FOCAL_PX + CENTER_PX
    camera = Camera(SIZE, FOCAL_PX, CENTER_PX, "double_sphere", xi=xi, alpha=alpha)
    assert_agreement(camera, rays, expected_px)


def test_eucm_agrees_with_colmap():
    pycolmap = pytest.importorskip("pycolmap")
    if "EUCM" not in pycolmap.CameraModelId.__members__:
        pytest.skip("this pycolmap has no EUCM")
    reference = pycolmap.Camera(model="EUCM", params=[*FOCAL_PX, *CENTER_PX, 0.63, 1.04])
    camera, rays = Camera(SIZE, FOCAL_PX, CENTER_PX, "eucm", alpha=0.63, beta=1.04), sample_rays(85)
    assert_agreement(camera, rays, reference.img_from_cam(rays))


@pytest.mark.parametrize(
    "distortion",
    [
        # An OAK factory calibration, with tilt.
        (0.333804786, -0.039075997, -7.1349e-05, -1.847e-05, -0.001497765, 0.665135801,
         -0.009810893, -0.009321175, 0, 0, 0, 0, 0.000196941, -0.000531697),
        # A pole next to a zero, at a radius of 0.5.
        (-4.0001, 0, 0, 0, 0, -4, 0, 0),
    ],
)  # fmt: skip
def test_rational_models_invert_over_the_whole_image(distortion):
    camera = Camera((1280, 800), (570, 570), (640, 400), "plumb_bob", distortion)
    points_px = np.random.default_rng(0).uniform(0, camera.size, (1000, 2))
    matrix = np.array([[570.0, 0, 640], [0, 570, 400], [0, 0, 1]])
    rays = camera.unproject(points_px)
    actual_px = cv2.projectPoints(rays, ZERO, ZERO, matrix, np.array(distortion, float))[0][:, 0]
    assert np.isfinite(rays).all()
    assert np.mean(np.linalg.norm(actual_px - points_px, axis=1) < 0.01) > 0.95


def test_a_fisheye_has_rays_beyond_90_degrees():
    camera = Camera(SIZE, (150, 150), CENTER_PX, "equidistant")
    np.testing.assert_allclose(
        camera.unproject([[620, 240]]), [[np.sin(2), 0, np.cos(2)]], atol=1e-9
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {"distortion": (-0.5, 0, 0.001, 0)},
        {"lens": "equidistant", "distortion": (-0.5, 0, 0, 0)},
        {"lens": "mei", "xi": 2},
        {"lens": "double_sphere", "alpha": 0.9},
        {"lens": "eucm", "alpha": 0.9, "beta": 1.2},
    ],
)
def test_a_pixel_outside_the_model_has_no_ray(parameters):
    camera = Camera(SIZE, (300, 300), CENTER_PX, **parameters)
    corner, missing, center = camera.unproject([[0, 0], [np.nan, np.nan], CENTER_PX])
    assert np.isnan([corner, missing]).all()
    np.testing.assert_allclose(center, [0, 0, 1], atol=1e-9)
    assert camera.unproject(np.zeros((0, 2))).shape == (0, 3)
