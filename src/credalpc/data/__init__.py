"""Variables, and the translation of arrays and frames into rows of numbers."""
