"""Readers for arrays, series, weight files and Python files, and the worker pool."""
