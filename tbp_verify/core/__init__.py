"""Utilities for every layer: exceptions, arrays, trees, formatting, rules and resource limits."""
