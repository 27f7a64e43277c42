"""Signs that the contents of a sound dataset are wrong."""
