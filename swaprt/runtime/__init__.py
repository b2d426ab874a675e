"""One call under one plan: its microbatches, the executor, and what it returns."""
