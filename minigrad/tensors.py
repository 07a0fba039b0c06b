"""Tensors and modules that were pickled by release 0.1 name `tensor` here."""

from minigrad.core.convert import tensor as tensor
