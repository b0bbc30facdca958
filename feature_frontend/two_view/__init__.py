"""Matching of any two images, across wide baselines, roll and different sizes."""
