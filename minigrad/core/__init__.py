"""A whole tape autodiff, with no particular op in it. Start with `tensor`, `op` and `autodiff`."""
