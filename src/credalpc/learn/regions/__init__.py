"""Deep circuits: structures that are laid out over a region graph and then trained."""
