"""Leaf families, one to a module."""
