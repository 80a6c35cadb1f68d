"""Analyses that compare the gradients of one case, which they access through `Linearization`."""
