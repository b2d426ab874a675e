"""What a call costs: FLOPs and bytes without allocating, and their conversion to seconds."""
