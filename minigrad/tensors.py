"""The tensor: immutable storage, its place on the tape, and its operators."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from minigrad import eager
from minigrad.arrays import BOOL, DTYPES, FLOAT32, FLOAT64, INT64, Array, Shape
from minigrad.backends import backend
from minigrad.foreign import as_numpy
from minigrad.ops import elementwise as ops
from minigrad.ops.base import Op
from minigrad.ops.matmul import MATMULS
from minigrad.ops.reductions import Extreme, Sum
from minigrad.ops.shapes import Reshape, Transpose
from minigrad.subscripts import subscript
from minigrad.tape import Node, OpNode, Transfer, backpropagate, mode

Axes = int | Sequence[int] | None

_exported: dict[int, dict[Array, Array]] = {}
_reversal = cache(lambda ndim: Transpose(tuple(range(ndim))[::-1]))


def apply(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    """Run an op now, or hand it to the tracer of the current step."""
    if mode.tracer is not None:
        return mode.tracer.apply(op, inputs)
    values = [x.storage for x in inputs]
    return record(op, eager.evaluate(op, values), values, inputs)


def record(op: Op, result: Any, values: list[Any], inputs: Sequence[Tensor]) -> Tensor:
    """The tensor for an op's result, on the tape if any input is."""
    if mode.recording:
        parents = [x.node for x in inputs]
        if any(parents) and result.dtype.kind == "f":
            return Tensor(result, OpNode(op, result, values, parents))
    return Tensor(result)


def _binary(op: Op, least: np.dtype, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if self.dtype.kind != "f" or not isinstance(other, Tensor) or other.dtype is not self.dtype:
            if other is None or isinstance(other, str):
                return NotImplemented
            self, other = promote(self, other, least=least)
        return apply(op, (other, self) if reflected else (self, other))

    return method


def _logical(op: Op) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        operands = promote(self, other)
        if operands[0].dtype != BOOL:
            raise TypeError(f"&, |, ^ and ~ take bool tensors, not {operands[0].dtype}")
        return apply(op, operands)

    return method


class Tensor:
    """An immutable array that remembers how it was computed. Make one with `minigrad.tensor`."""

    __slots__ = ("__weakref__", "dtype", "grad", "node", "shape", "storage")
    __array_ufunc__ = None  # makes `ndarray * tensor` call the tensor's operator

    apply, untracked = staticmethod(apply), staticmethod(lambda storage: Tensor(storage))

    def __init__(self, storage: Any, node: Node | None = None) -> None:
        self.storage, self.node = storage, node
        self.shape: Shape = storage.shape
        self.dtype: np.dtype = storage.dtype
        self.grad: Tensor | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        """ "cpu" or "cuda"."""
        return self.storage.device

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return apply(_reversal(len(self.shape)), (self,))

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this tensor. It can be set on tensors that no tracked op made."""
        return self.node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if self.node is not None and self.node.parents:
            raise RuntimeError("a computed tensor cannot leave the tape; use detach()")
        if self.dtype.kind != "f":
            raise TypeError(f"only float tensors can require gradients, not {self.dtype}")
        self.node = Node(self.shape) if wanted else None
        if wanted:
            self.retain_grad()

    def retain_grad(self) -> None:
        """Make `backward` fill in `grad` although this tensor is not a leaf."""
        if self.node is None:
            raise RuntimeError("this tensor does not require gradients")
        self.node.keeper = weakref.ref(self)

    def backward(self, grad: TensorLike | None = None) -> None:
        """Add this tensor's gradient to the `grad` of every leaf. `grad` has this tensor's shape, and may be
        left out for a single number."""
        if self.node is None:
            raise RuntimeError("backward() needs a tensor that was computed from one with requires_grad=True")
        if grad is None:
            if self.size != 1:
                raise ValueError(f"backward() needs a gradient for a tensor of shape {self.shape}")
            seed = Tensor(eager.filled(self.shape, 1, self.dtype, self.device))
        else:
            is_like = isinstance(grad, Tensor) and grad.dtype is self.dtype
            seed = Tensor((grad if is_like else promote(self, grad)[1]).storage)  # type: ignore[union-attr]
            if seed.shape != self.shape:
                raise ValueError(f"the gradient has shape {seed.shape}, but the tensor has {self.shape}")
        for node, g in backpropagate([(self.node, seed)]).items():
            if node.keeper and (keeper := node.keeper()) is not None and keeper.node is node:
                keeper.grad = g if keeper.grad is None else keeper.grad + g

    def detach(self) -> Tensor:
        """The same values, cut from the tape."""
        return Tensor(self.storage) if mode.tracer is None else mode.tracer.detach(self)

    def numpy(self) -> np.ndarray:
        """A NumPy copy of the values."""
        if mode.tracer is not None:
            mode.tracer.read(self)
        return eager.to_numpy(self.storage)

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self.numpy().item()

    def constant(self, value: float) -> Tensor:
        """A number as a 0-d tensor of this tensor's dtype."""
        return scalar(value, self.dtype, self.storage.device)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The values as another dtype. Gradients flow between float dtypes."""
        dtype = check_dtype(dtype)
        return self if dtype == self.dtype else apply(ops.Cast(dtype), (self,))

    def to(self, device: str) -> Tensor:
        """The tensor on `device`. Gradients flow back to where it was."""
        if device == self.device:
            return self
        moved = eager.from_numpy(self.numpy(), self.dtype, device)
        return Tensor(moved, Transfer(self.node, self.device) if self.node and mode.recording else None)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """For other GPU libraries. They get a copy on the device, which lives as long as this tensor."""
        if self.device != "cuda":
            raise AttributeError("only a tensor on 'cuda' has __cuda_array_interface__")
        copies = _exported.setdefault(id(self), {})
        if not copies:
            weakref.finalize(self, _exported.pop, id(self))
        if self.storage not in copies:
            copies[self.storage] = eager.copy(self.storage)
        return backend("cuda").interface_of(copies[self.storage])

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in another shape, in which one size may be -1."""
        sizes = as_shape(shape[0] if len(shape) == 1 else shape, unknown=True)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)):
            sizes = tuple(self.size // known if size == -1 else size for size in sizes)
        if -1 in sizes or math.prod(sizes) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape[0] if len(shape) == 1 else shape}")
        return apply(Reshape(sizes), (self,))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The sum along `axis`, by default along all axes."""
        return self._reduce(Sum, axis, keepdims, least=INT64)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The mean along `axis`, by default along all axes."""
        return self.sum(axis, keepdims) / math.prod(self.shape[i] for i in as_axes(axis, self.ndim))

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The largest value along `axis`. Ties share the gradient."""
        return self._reduce(lambda axes: Extreme("maximum", axes), axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The smallest value along `axis`. Ties share the gradient."""
        return self._reduce(lambda axes: Extreme("minimum", axes), axis, keepdims)

    def _reduce(self, make: Callable[[Shape], Op], axis: Axes, keepdims: bool, least: np.dtype = BOOL) -> Tensor:
        axes = as_axes(axis, self.ndim)
        result = make(axes)(*promote(self, least=least))
        kept = tuple(size for i, size in enumerate(self.shape) if i not in axes)
        return result if keepdims else Reshape(kept)(result)

    __add__, __radd__ = _binary(ops.ADD, INT64), _binary(ops.ADD, INT64, True)
    __sub__, __rsub__ = _binary(ops.SUBTRACT, INT64), _binary(ops.SUBTRACT, INT64, True)
    __mul__, __rmul__ = _binary(ops.MULTIPLY, INT64), _binary(ops.MULTIPLY, INT64, True)
    __truediv__, __rtruediv__ = _binary(ops.DIVIDE, FLOAT32), _binary(ops.DIVIDE, FLOAT32, True)
    __rpow__ = _binary(ops.POWER, FLOAT32, True)
    __lt__, __gt__ = _binary(ops.LESS, BOOL), _binary(ops.LESS, BOOL, True)
    __le__, __ge__ = _binary(ops.LESS_EQUAL, BOOL), _binary(ops.LESS_EQUAL, BOOL, True)
    __eq__, __ne__ = _binary(ops.EQUAL, BOOL), _binary(ops.NOT_EQUAL, BOOL)  # type: ignore[assignment]
    __and__ = __rand__ = _logical(ops.AND)
    __or__ = __ror__ = _logical(ops.OR)
    __xor__ = __rxor__ = _logical(ops.NOT_EQUAL)
    __hash__ = object.__hash__

    def __invert__(self) -> Tensor:
        return self ^ True

    def __neg__(self) -> Tensor:
        return apply(ops.NEGATIVE, promote(self, least=INT64))

    def __abs__(self) -> Tensor:
        return apply(ops.ABS, promote(self, least=INT64))

    def __pow__(self, exponent: TensorLike) -> Tensor:
        if isinstance(exponent, int) and exponent == 2:
            return self * self
        return apply(ops.POWER, promote(self, exponent, least=FLOAT32))

    def __matmul__(self, other: TensorLike) -> Tensor:
        return matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return matmul(other, self)

    def __getitem__(self, key: Any) -> Tensor:
        return subscript(self, key, lambda ids: tensor(ids, INT64, self.device))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor is immutable, so NumPy can only have a copy of it")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        """For `torch.from_dlpack` and its like. They get a copy, since they may write to it."""
        if options.get("copy") is False:
            raise BufferError("a tensor is immutable, so other libraries can only have a copy of it")
        if self.device != "cpu":
            raise BufferError('DLPack needs .to("cpu") first; a tensor on the GPU offers __cuda_array_interface__')
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.numpy(), None, self.device, self.requires_grad)

    def __repr__(self) -> str:
        name = "parameter" if hasattr(self, "assign") else "tensor"
        if not isinstance(self.storage, Array):
            return f"{name}(traced, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(eager.to_numpy(self.storage), separator=", ", prefix=f"{name}(")
        place = f", device={self.device!r}" * (self.device != "cpu")
        return f"{name}({values}, dtype={self.dtype}{place}{', requires_grad=True' * self.requires_grad})"


TensorLike = Tensor | ArrayLike


def tensor(
    data: TensorLike, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor holding a copy of `data`. Python floats become float32, and NumPy arrays keep their dtype;
    narrower integers and floats widen to int64 and float32. By default a tensor, or another library's GPU array, stays
    on its device."""
    if not isinstance(data, (Tensor, np.ndarray)) and hasattr(data, "__cuda_array_interface__"):
        data = _from_gpu_array(data)
        result = data.astype(data.dtype if dtype is None else dtype).to(device or "cuda")
    else:
        values, device = _numbers(data), device or (data.device if isinstance(data, Tensor) else mode.device)
        dtype = _natural_dtype(data, values) if dtype is None else check_dtype(dtype)
        result = Tensor(eager.from_numpy(values, dtype, device))
    if requires_grad:
        result.requires_grad = True
    return result


def _from_gpu_array(data: Any) -> Tensor:
    with backend("cuda").borrowed(data.__cuda_array_interface__) as view:
        return Tensor(eager.copy(Array(view.buffer, view.layout._replace(dtype=check_dtype(view.dtype)))))


def beside(x: TensorLike, other: Tensor) -> Tensor:
    """A tensor as it is, and other data as a tensor on the device of `other`."""
    return x if isinstance(x, Tensor) else tensor(x, device=other.device)


def _numbers(data: Any) -> np.ndarray:
    values = as_numpy(data)
    if values.dtype.kind not in "fiub":
        raise TypeError(f"a tensor holds floats, integers or booleans, not {values.dtype}")
    return values


def _natural_dtype(data: Any, values: np.ndarray) -> np.dtype:
    if values.dtype.kind != "f":
        return BOOL if values.dtype == BOOL else INT64
    return FLOAT64 if values.itemsize >= 8 and (hasattr(data, "dtype") or hasattr(data, "__dlpack__")) else FLOAT32


_RANK = {BOOL: 0, INT64: 1, FLOAT32: 2, FLOAT64: 3}
_PYTHON_DTYPES = {bool: BOOL, int: INT64, float: FLOAT32}


def promote(*operands: Any, least: np.dtype = BOOL, near: str | None = None) -> list[Tensor]:
    """The operands as tensors of one dtype, no lower than `least`. A float tensor decides it. Other data goes
    to the device of the tensors, or if there are none, to `near`."""
    first = operands[0]
    if isinstance(first, Tensor) and first.dtype.kind == "f":
        for x in operands:
            if not isinstance(x, Tensor) or x.dtype is not first.dtype:
                break
        else:
            return list(operands)
    dtype = device = None
    for x in operands:
        if isinstance(x, Tensor):
            device = x.storage.device
            if x.dtype.kind == "f":
                if dtype is not None and x.dtype != dtype:
                    raise TypeError("cannot mix float32 and float64 tensors; convert one with astype()")
                dtype = x.dtype
    if dtype is None:
        dtype = max(least, *map(_own_dtype, operands), key=_RANK.__getitem__)
    return [_convert(x, dtype, device or near or mode.device) for x in operands]


def _own_dtype(x: Any) -> np.dtype:
    if isinstance(x, Tensor):
        return x.dtype
    return _PYTHON_DTYPES[type(x)] if type(x) in _PYTHON_DTYPES else _natural_dtype(x, _numbers(x))


def _convert(x: Any, dtype: np.dtype, device: str) -> Tensor:
    if isinstance(x, Tensor):
        return x if x.dtype is dtype else x.astype(dtype)
    return scalar(x, dtype, device) if isinstance(x, (int, float)) else tensor(x, dtype, device)


def scalar(value: float, dtype: np.dtype, device: str) -> Tensor:
    """A number as a 0-d tensor."""
    return Tensor(eager.filled((), value, dtype, device))


def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """The matrix product (..., m, k) @ (..., k, n) -> (..., m, n), with NumPy's rules for vectors and batches."""
    a, b = promote(a, b, least=FLOAT32)
    if not a.shape or not b.shape:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}: use * for a single number")
    if len(b.shape) == 1:
        product = matmul(a, b.reshape(*b.shape, 1))
        return product.reshape(product.shape[:-1])
    if len(a.shape) == 1:
        product = matmul(a.reshape(1, *a.shape), b)
        return product.reshape((*product.shape[:-2], product.shape[-1]))
    return apply(MATMULS[mode.precision], (a, b))


def check_dtype(dtype: DTypeLike) -> np.dtype:
    """One of the four dtypes that tensors have."""
    try:
        return DTYPES[DTYPES.index(np.dtype(dtype))]
    except ValueError:
        raise TypeError(f"dtype must be float32, float64, int64 or bool, not {np.dtype(dtype)}") from None


def as_shape(shape: int | Sequence[int], unknown: bool = False) -> Shape:
    """A size or sizes as a tuple of Python integers. `unknown` allows -1."""
    sizes = tuple(map(operator.index, [shape] if isinstance(shape, (int, np.integer)) else shape))
    if sizes and min(sizes) < -unknown:
        raise ValueError(f"shape {sizes} has a negative size")
    return sizes


def as_axes(axis: Axes, ndim: int) -> Shape:
    """Sorted, non-negative axes. None means all of them."""
    return tuple(range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim)))
