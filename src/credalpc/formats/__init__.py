"""Circuits on disk and on paper."""
