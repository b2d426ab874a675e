"""Weights that are still in their files, and how each library stores them. No library is imported until it is used."""
