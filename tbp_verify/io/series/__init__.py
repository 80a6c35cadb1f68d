"""Read a time series. Each data row is used, is a gap, or raises an error with its line number."""
