"""The reference back-end: sliding-window odometry from results, a camera rig and IMU samples."""
