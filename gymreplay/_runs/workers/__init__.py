"""A run with several workers. Each records a share into its own part of the dataset."""
