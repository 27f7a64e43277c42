"""The buffer that users hold: a store, the ways into it and the ways out of it."""
