"""The compiled machine that evaluates a circuit on a tile of rows."""
