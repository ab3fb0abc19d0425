"""The hottest steps of training on a processor, in single precision, each fused over data in the cache."""
