"""Illumination and camera effects, for a batch of rendered images."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from feature_frontend.training.data.augmentation import sample_log_uniform
from feature_frontend.training.device import sample_gaussian_like, upload

KERNEL_RADIUS_PX = 7


@torch.no_grad()
def simulate_sensor(rng: Generator, images: Tensor) -> Tensor:
    """Apply random gamma, illumination, shadows, blur or sharpening, exposure and noise.

    Args:
        rng: The only source of randomness.
        images: (B, 1, H, W) intensities from 0 to about 1.

    Returns:
        (B, 1, H, W) whole numbers from 0 to 255, as floats.
    """
    count, device = len(images), images.device
    shape = count, 1, 1, 1
    is_dark = rng.random(shape) < 0.15
    parameters = [
        sample_log_uniform(rng, 0.65, 1.5, *shape),
        np.where(is_dark, sample_log_uniform(rng, 0.13, 0.6, *shape), rng.uniform(0.6, 1.4, shape)),
        sample_log_uniform(rng, 0.4, 4, *shape),
        rng.uniform(-0.7, 1, shape).clip(min=0),
    ]
    gamma, exposure, noise_sigma, noise_correlation = upload(np.stack(parameters), device)

    images = images.clamp(1e-4, 1.2) ** gamma * _sample_illumination(rng, images)
    padded = F.pad(images, [KERNEL_RADIUS_PX] * 4, mode="replicate")
    kernels = upload(_sample_kernels(rng, count), device)
    images = F.conv2d(padded.view(1, count, *padded.shape[2:]), kernels, groups=count)

    noise = sample_gaussian_like(rng, images)
    images, noise = (values.reshape(count, 1, *values.shape[2:]) for values in (images, noise))
    # Demosaicing and compression correlate the noise of neighboring pixels.
    noise = torch.lerp(noise, 3 * F.avg_pool2d(noise, 3, 1, 1), noise_correlation)
    return (images * (255 * exposure) + noise * noise_sigma).clamp(0, 255).round()


def _sample_illumination(rng: Generator, images: Tensor) -> Tensor:
    """Return a smooth gain for each pixel, with shadow edges in some images."""
    shape = len(images), 1, 1, 1

    def sample_field(knot_count: int) -> Tensor:
        knots = torch.from_numpy(rng.normal(0, 1, (len(images), 1, knot_count, knot_count)))
        coarse = upload(F.interpolate(knots, (32, 32), mode="bicubic").numpy(), images.device)
        return F.interpolate(coarse, images.shape[2:], mode="bilinear")

    parameters = [
        rng.uniform(-0.25, 0.4, shape).clip(min=0),
        rng.uniform(0.2, 0.9, shape) * (rng.random(shape) < 0.15),
        sample_log_uniform(rng, 3, 40, *shape),
    ]
    variation, shadow_depth, shadow_sharpness = upload(np.stack(parameters), images.device)
    shadow = torch.sigmoid((sample_field(6) - 0.6) * shadow_sharpness)
    return torch.exp(variation * sample_field(4) - shadow_depth * shadow)


def _sample_kernels(rng: Generator, count: int) -> np.ndarray:
    """Return (count, 1, K, K) kernels: motion blur, defocus, unsharp masking or nearly none."""
    shape = count, 1, 1, 1
    y, x = np.mgrid[(slice(-KERNEL_RADIUS_PX, KERNEL_RADIUS_PX + 1),) * 2]
    effect = rng.choice(["motion", "defocus", "sharpen", "none"], shape, p=[0.22, 0.18, 0.2, 0.4])
    length = sample_log_uniform(rng, 2, 13, *shape) * (effect == "motion")
    sigma = np.where(effect == "defocus", rng.uniform(0.5, 1.7, shape), 0.3 + 0.15 * (length > 0))
    angle = rng.uniform(0, np.pi, shape)
    along = (np.abs(x * np.cos(angle) + y * np.sin(angle)) - length / 2).clip(min=0)
    across = y * np.cos(angle) - x * np.sin(angle)
    blur = np.exp(-(along**2 + across**2) / (2 * sigma**2))
    blur /= blur.sum((2, 3), keepdims=True)

    surround = np.exp(-(x**2 + y**2) / 4)
    sharpening = rng.uniform(0, 0.8, shape) * (effect == "sharpen")
    kernels = blur + sharpening * (blur - surround / surround.sum())
    return np.where(np.abs(kernels) > 1e-8, kernels, 0)  # Denormals would slow a CPU down.
