"""Each library's way to run each kind of case.

A function takes a case and returns {label: run}, where `run()` does the work once and returns arrays that every
library must agree on. Training computes the gradients of the weights and of the input. A library that runs on the GPU
also has `use(device)`, and `wait()`, which returns when the queued work is done.
"""
