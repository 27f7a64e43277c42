"""The built-in views: each says which rows start an item, and what an item reads."""
