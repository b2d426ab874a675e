"""Calls whose backward pass the script starts itself: `model(...)` and `pipe.forward`, and the step that stays open."""
