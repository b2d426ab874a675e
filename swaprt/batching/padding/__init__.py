"""Drops a batch's padding, where that is proved to change nothing."""
