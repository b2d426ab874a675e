"""`swaprt run` puts this folder on the path of each process of its command."""
