"""Splitting by replay: find the layers, record one run, and replay it as a stage."""
