"""Where a dataset is: a local folder, or a URI and its driver."""
