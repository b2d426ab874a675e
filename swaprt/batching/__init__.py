"""Better ways to divide a batch than into equal microbatches."""
