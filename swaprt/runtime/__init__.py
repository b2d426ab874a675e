"""Runs a plan: transport, executor, microbatches, gradients and migration."""
