"""Structures: recipes that turn training rows into a circuit."""
