"""The array functions, with NumPy's names and arguments."""
