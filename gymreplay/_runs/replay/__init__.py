"""`gymreplay verify --replay`: making a dataset's envs again, and rerunning its actions."""
