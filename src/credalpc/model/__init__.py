"""What a circuit is made of: nodes, leaves, local sets, factors and the frozen layout."""
