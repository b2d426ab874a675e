"""What keeps a script for one process working on a split model."""
