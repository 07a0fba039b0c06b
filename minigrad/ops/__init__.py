"""The ops, by family. Each is stated in one place: its public function, shape, kernel, derivatives, and which axes it
treats separately. Eager tensors and the compiler both work from that."""

from minigrad.ops import creation, elementwise, shapes, subscripts

__all__ = ["creation", "elementwise", "shapes", "subscripts"]  # for the methods of Tensor
