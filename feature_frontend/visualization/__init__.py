"""Track images, videos and Rerun recordings."""
