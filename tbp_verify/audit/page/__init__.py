"""The audit results as documents. Every number and verdict is read from the results."""
