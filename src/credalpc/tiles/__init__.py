"""Passes over wide circuits as small matrix products, in float32 or float64: for EM and for likelihoods."""
