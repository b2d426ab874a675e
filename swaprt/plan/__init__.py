"""Partition, schedule and simulate: pure functions on plain data. Nothing here imports torch."""
