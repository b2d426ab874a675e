"""What scripts for one process do with a model. On a split one, each of these is right, or raises by name."""
