"""The normal distribution over several variables."""
