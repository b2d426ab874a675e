"""Checkpoints, exports, and the first values of a model that was built on the meta device."""
