"""Local folders and URIs as one kind of path, with atomic writes and locks."""
