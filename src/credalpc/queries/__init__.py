"""Queries, each compiled to a program for the engine."""
