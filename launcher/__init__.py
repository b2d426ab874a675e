"""The `swaprt` command. It imports `swaprt`, never the reverse."""
