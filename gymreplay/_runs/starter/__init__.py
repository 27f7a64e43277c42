"""Help with writing configs: a starter that fits an env, and the JSON Schema."""
