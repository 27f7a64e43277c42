"""Writers check the steps that they are given, turn them into rows, and stage them in a store."""
