"""Lens distortion on the normalized image plane, and its inverse.

A point is the complex number `x + iy`, which halves the number of array operations. The radial
terms are inverted by a lookup table, and the much smaller other terms by fixed-point iteration.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.polynomial.polynomial import polyroots, polyval

TABLE_SIZE = 8192
MAX_ITERATIONS = 30
TOLERANCE = 2e-6  # On the normalized plane: 0.001 px at a focal length of 500 px.
POLE_MARGIN = 0.03  # Relative to the radius of a pole of the rational model.


class InverseRadialTable:
    """The ratio of undistorted to distorted radius, sampled uniformly in the distorted radius."""

    def __init__(self, radii: np.ndarray, distorted_radii: np.ndarray, max_radius: float) -> None:
        """Tabulate a distortion curve from its positive samples, as far as it is increasing."""
        decreasing = np.flatnonzero(~(np.diff(distorted_radii, prepend=0) > 0))
        count = max(decreasing[0], 1) if len(decreasing) else len(radii)
        radii, distorted_radii = np.r_[0, radii[:count]], np.r_[0, distorted_radii[:count]]
        step = min(max_radius, abs(distorted_radii[-1])) / TABLE_SIZE
        grid = step * np.arange(1, TABLE_SIZE + 1)
        ratios = np.r_[1, np.interp(grid, distorted_radii, radii) / grid]
        self._inverse_step = 1 / step
        self._ratios, self._gradients = ratios, np.r_[np.diff(ratios), np.nan]

    def interpolate_ratios(self, distorted_radii: np.ndarray) -> np.ndarray:
        """Return the ratio at each radius (N,); NaN beyond the invertible range."""
        positions = np.fmin(distorted_radii * self._inverse_step, TABLE_SIZE)
        indices = positions.astype(np.intp)
        return self._ratios[indices] + (positions - indices) * self._gradients[indices]


@lru_cache(maxsize=16)
def build_equidistant_table(coefficients: tuple[float, ...]) -> InverseRadialTable:
    """Tabulate the Kannala-Brandt model up to 180 degrees. Its undistorted radius is the angle."""
    angles = np.linspace(0, np.pi, 4 * TABLE_SIZE)[1:]
    return InverseRadialTable(angles, angles * polyval(angles**2, [1, *coefficients]), 2 * np.pi)


@dataclass(frozen=True)
class OpenCvDistortion:
    """OpenCV's model: rational radial, tangential, thin-prism and sensor tilt terms.

    Attributes:
        coefficients: `k1 k2 p1 p2 k3 k4 k5 k6 s1 s2 s3 s4 tau_x tau_y`.
        max_radius: The largest distorted radius that `undistort` must invert.
    """

    coefficients: tuple[float, ...]
    max_radius: float

    def distort(self, points: np.ndarray) -> np.ndarray:
        """Distort complex points (N,)."""
        squared_radii = (points * points.conj()).real
        distorted = points * self._compute_radial_factors(squared_radii)
        distorted += self._compute_offsets(points, squared_radii)
        return distorted if self._tilt is None else _apply_homography(self._tilt, distorted)

    def undistort(self, distorted: np.ndarray) -> np.ndarray:
        """Invert `distort`. The result is NaN where the model has no inverse."""
        if self._tilt is not None:
            distorted = _apply_homography(np.linalg.inv(self._tilt), distorted)
        points, offsets = self._undistort_radially(distorted)
        if not any(self.coefficients[2:4] + self.coefficients[8:12]):
            return points
        for _ in range(MAX_ITERATIONS):
            previous_offsets = offsets
            points, offsets = self._undistort_radially(distorted - offsets)
            # The change in the offsets is exactly the error that distorting `points` would leave.
            is_inexact = np.abs(offsets - previous_offsets) > TOLERANCE
            if not is_inexact.any():
                return points
        return np.where(is_inexact, np.nan, points)

    def _undistort_radially(self, distorted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        radii = np.abs(distorted)
        ratios = _build_opencv_table(self).interpolate_ratios(radii)
        points = distorted * ratios
        return points, self._compute_offsets(points, (radii * ratios) ** 2)

    def _compute_radial_factors(self, squared_radii: np.ndarray) -> np.ndarray:
        k1, k2, _, _, k3, k4, k5, k6 = self.coefficients[:8]
        factors = 1 + squared_radii * (k1 + squared_radii * (k2 + squared_radii * k3))
        if k4 or k5 or k6:
            factors /= 1 + squared_radii * (k4 + squared_radii * (k5 + squared_radii * k6))
        return factors

    def _compute_offsets(self, points: np.ndarray, squared_radii: np.ndarray) -> np.ndarray:
        """Return the sum of the tangential and thin-prism terms."""
        p1, p2 = self.coefficients[2:4]
        s1, s2, s3, s4 = self.coefficients[8:12]
        offsets = complex(p2, -p1) * points * points
        offsets += complex(2 * p2 + s1, 2 * p1 + s3) * squared_radii
        if s2 or s4:
            offsets += complex(s2, s4) * squared_radii**2
        return offsets

    @cached_property
    def _tilt(self) -> np.ndarray | None:
        """The homography onto a tilted sensor, or None without tilt."""
        if not any(self.coefficients[12:]):
            return None
        cos_x, cos_y = np.cos(self.coefficients[12:])
        sin_x, sin_y = np.sin(self.coefficients[12:])
        return np.array(
            [[cos_x, 0, 0], [-sin_x * sin_y, cos_y, 0], [sin_y, -cos_y * sin_x, cos_y * cos_x]]
        )


@lru_cache(maxsize=16)
def _build_opencv_table(model: OpenCvDistortion) -> InverseRadialTable:
    radii = np.tan(np.linspace(0, np.radians(89.9), 4 * TABLE_SIZE)[1:])
    # Rational calibrations often have a pole next to a zero inside the image. Interpolate across.
    for root in polyroots([1, *model.coefficients[5:8]]):
        if root.real > 0 and abs(root.imag) < POLE_MARGIN * root.real:
            radii = radii[np.abs(radii / np.sqrt(root.real) - 1) > POLE_MARGIN]
    distorted_radii = radii * model._compute_radial_factors(radii**2)
    return InverseRadialTable(radii, distorted_radii, model.max_radius)


def _apply_homography(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    x, y = points.real, points.imag
    numerator = complex(*matrix[:2, 0]) * x + complex(*matrix[:2, 1]) * y + complex(*matrix[:2, 2])
    return numerator * (1 / (matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2]))
