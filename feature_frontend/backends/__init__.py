"""Back-end adapters that need no ROS."""
