"""Experience, stored once: lanes of rows in blocks from one pool."""
