"""`gymreplay init`: a starter config that fits an env."""
