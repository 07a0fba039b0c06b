"""Cells, the loop that unrolls one, and layers of them."""
