"""`gymreplay verify --replay`: rebuilds a dataset's envs, and reruns its actions."""
