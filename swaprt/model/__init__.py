"""Facts about a module tree: its weights and layers, what stands in for absent ones, and its random streams."""
