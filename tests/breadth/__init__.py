"""Records many real envs, and compares each buffer with a plain log. See docs/breadth.md."""
