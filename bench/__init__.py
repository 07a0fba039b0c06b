"""Benchmarks beside PyTorch, JAX and NumPy. Run `python -m bench --help`."""
