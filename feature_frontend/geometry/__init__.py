"""Camera models, the camera rig, calibration files, and depth."""
