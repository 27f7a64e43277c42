"""`DeviceBuffer`: a replay buffer in plain torch, which never waits for its device."""
