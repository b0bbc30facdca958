"""Keyframe tracking."""
