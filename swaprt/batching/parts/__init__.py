"""Runs the rows of one whole batch in parts, so that the ranks overlap."""
