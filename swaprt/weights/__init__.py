"""Which rank holds each weight, how weights move, and how their gradients are summed."""
