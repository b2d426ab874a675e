"""Memory tiers, and the swapping of activations, weights, gradients and optimizer state."""
