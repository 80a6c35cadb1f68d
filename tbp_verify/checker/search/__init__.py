"""The search for weights and a length at which the gradient is wrong. It formats no text."""
