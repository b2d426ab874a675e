"""Going on after a worker has died, or a step has run out of memory."""
