"""Training the parameters of a circuit whose structure is fixed."""
