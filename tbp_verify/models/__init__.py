"""Models defined as stages of gates, and the cases that combine them with weights and data."""
