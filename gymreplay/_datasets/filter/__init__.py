"""`gymreplay filter`: choosing episodes, and writing them as new datasets."""
