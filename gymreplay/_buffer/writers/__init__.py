"""Writers validate steps, turn them into rows, and stage them in a store."""
