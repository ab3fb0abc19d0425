"""The experiments of T. Centen, "Beyond tree-shaped credal sum-product networks" (TU Eindhoven, 2021)."""
