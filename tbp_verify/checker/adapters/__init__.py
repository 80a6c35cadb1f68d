"""Calls the user's code with copies of its arguments, at any weights and on any prefix."""
