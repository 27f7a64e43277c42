"""A config: a file becomes a document, then checked settings. Nothing here makes an env."""
