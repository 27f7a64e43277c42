"""A run with several workers. Each records a share into a part of its own; an engine runs them."""
