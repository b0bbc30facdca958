"""File, thread and timestamp utilities."""
