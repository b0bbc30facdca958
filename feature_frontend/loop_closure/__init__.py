"""Place recognition and loop verification."""
