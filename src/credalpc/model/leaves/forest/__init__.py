"""Generative forests as one block, evaluated along the paths that a row can take."""
