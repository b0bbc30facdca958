"""Frame processing and health monitoring for live and recorded input."""
