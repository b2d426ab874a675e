"""What a run may change in a model and beside it, how such a change is seen, and how it is undone."""
