"""Model directories: lookup, import and download."""
