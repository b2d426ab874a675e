"""What swaprt does differently in backward: logits that need not exist, and weight gradients that can wait."""
