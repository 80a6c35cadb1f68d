"""Follows values through the stop-gradients of unmodified PyTorch code. Imports PyTorch."""
