"""Looking at a dataset: the page of `gymreplay view`, and the files of `gymreplay video`."""
