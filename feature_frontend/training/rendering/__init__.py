"""A batched renderer of random scenes with exact correspondences, on any torch device."""
