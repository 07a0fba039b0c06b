"""Benchmarks beside PyTorch, JAX, ONNX Runtime and NumPy. Run `python -m bench --help`."""
