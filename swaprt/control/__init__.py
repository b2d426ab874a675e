"""The control plane: messages, coordinator and client, on ZeroMQ and msgpack. Nothing here imports torch."""
