"""The machine: a device with its streams, how a rank takes its GPU, and the host's memory."""
