"""Numerical derivatives of the user's loss, compared with the analytical gradient."""
