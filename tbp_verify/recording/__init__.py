"""Measures what each stopped gradient costs an unmodified PyTorch training loop."""
