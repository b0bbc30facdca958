"""Keypoint detectors and descriptors."""
