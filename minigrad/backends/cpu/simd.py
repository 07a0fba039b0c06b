"""Vector registers as Python values: arithmetic on them emits LLVM code.

Numba has no vector `exp`, and its loops use half of an AVX-512 register, so kernels name vectors themselves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.codegen import get_host_cpu_features

from minigrad.backends.cpu.machine import I32, I64, call_symbol
from minigrad.backends.layout import BOOL

_features = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
FEATURES = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}
VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16
REGISTERS = 32 if FEATURES & {"avx512f", "neon"} else 16

LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
LN2_LOW = -2.1219444005469058277e-4


def element_type(dtype: np.dtype) -> Any:
    """The LLVM type of one element in memory."""
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


def vector_type(dtype: np.dtype, count: int) -> Any:
    return ir.VectorType(ir.IntType(1) if dtype == BOOL else element_type(dtype), count)


def _suffix(dtype: np.dtype, count: int) -> str:
    return f"v{count}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[[Lanes, Any], Lanes]:
    def operator(self: Lanes, other: Any) -> Lanes:
        values = (self.value, self.like(other).value)[:: -1 if reflected else 1]
        if self.dtype.kind == "f":
            return self.holding(getattr(self.builder, on_floats)(*values, flags=("contract",)))
        return self.holding(getattr(self.builder, on_integers)(*values))

    return operator


def _comparison(test: str) -> Callable[[Lanes, Any], Any]:
    def operator(self: Lanes, other: Any) -> Lanes:
        b = self.builder
        on_floats = b.fcmp_unordered if test == "!=" else b.fcmp_ordered
        compare = {"f": on_floats, "i": b.icmp_signed}.get(self.dtype.kind, b.icmp_unsigned)
        return Lanes(b, compare(test, self.value, self.like(other).value), BOOL)

    return operator


class Lanes:
    """One vector of floats, integers or booleans. Python numbers take the dtype of the vector they meet."""

    def __init__(self, builder: Any, value: Any, dtype: np.dtype) -> None:
        self.builder, self.value, self.dtype, self.count = builder, value, dtype, value.type.count

    @staticmethod
    def constant(builder: Any, numbers: Sequence[float], dtype: np.dtype) -> Lanes:
        exact = [float(dtype.type(n)) if dtype.kind == "f" else int(n) for n in numbers]
        return Lanes(builder, vector_type(dtype, len(exact))(exact), dtype)

    @staticmethod
    def splat(builder: Any, scalar: Any, dtype: np.dtype, count: int) -> Lanes:
        first = builder.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, I32(0))
        return Lanes(builder, first, dtype).shuffle([0] * count)

    @staticmethod
    def load(builder: Any, address: Any, dtype: np.dtype, count: int, mask: Lanes | None = None) -> Lanes:
        """`count` elements at an integer `address`. Lanes outside `mask` are zero, and are not touched."""
        kind = ir.VectorType(element_type(dtype), count)
        pointer = builder.inttoptr(address, kind.as_pointer())
        if mask is None:
            value = builder.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.{_suffix(dtype, count)}.p0"
            value = call_symbol(builder, name, kind, pointer, I32(1), mask.value, kind(None))
        return Lanes(builder, builder.icmp_unsigned("!=", value, kind(None)) if dtype == BOOL else value, dtype)

    @staticmethod
    def load_splat(builder: Any, address: Any, dtype: np.dtype, count: int) -> Lanes:
        """The one element at `address`, in every lane."""
        return Lanes.splat(builder, Lanes.load(builder, address, dtype, 1).first(), dtype, count)

    @staticmethod
    def below(builder: Any, limit: Any, count: int) -> Lanes:
        """A mask of the lanes whose index is below `limit`."""
        dtype = np.dtype("int32")
        limits = Lanes.splat(builder, builder.trunc(limit, I32), dtype, count)
        return Lanes.constant(builder, range(count), dtype) < limits

    def store(self, address: Any, mask: Lanes | None = None) -> None:
        b = self.builder
        value = self.astype(np.dtype("uint8")).value if self.dtype == BOOL else self.value
        pointer = b.inttoptr(address, value.type.as_pointer())
        if mask is None:
            b.store(value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(self.dtype, self.count)}.p0"
            call_symbol(b, name, ir.VoidType(), value, pointer, I32(1), mask.value)

    def holding(self, value: Any) -> Lanes:
        return Lanes(self.builder, value, self.dtype)

    def like(self, other: Any) -> Lanes:
        if isinstance(other, Lanes):
            return other
        return Lanes.constant(self.builder, [other] * self.count, self.dtype)

    def first(self) -> Any:
        return self.builder.extract_element(self.value, I64(0))

    def shuffle(self, lanes: Sequence[int], other: Lanes | None = None) -> Lanes:
        """Pick lanes by index from this vector followed by `other`."""
        indices = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.holding(self.builder.shuffle_vector(self.value, (other or self).value, indices))

    def across(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """All lanes combined, in every lane."""
        result = self
        while result.count > 1:
            half = result.count // 2
            result = combine(result.shuffle(range(half)), result.shuffle(range(half, 2 * half)))
        return result.shuffle([0] * self.count)

    def astype(self, dtype: np.dtype) -> Lanes:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        b, kind, grows = self.builder, vector_type(dtype, self.count), dtype.itemsize >= self.dtype.itemsize
        if self.dtype.kind == "f" and dtype.kind != "f":
            name = f"llvm.fptosi.sat.{_suffix(dtype, self.count)}.{_suffix(self.dtype, self.count)}"
            return Lanes(b, call_symbol(b, name, kind, self.value), dtype)
        if self.dtype.kind == "f":
            convert = b.fpext if grows else b.fptrunc
        elif self.dtype.kind == "i":
            convert = b.sitofp if dtype.kind == "f" else b.sext if grows else b.trunc
        else:
            convert = b.uitofp if dtype.kind == "f" else b.zext if grows else b.trunc
        return Lanes(b, convert(self.value, kind), dtype)

    def reinterpret(self, kind: str) -> Lanes:
        """The same bits as floats ("f") or integers ("i", "u")."""
        dtype = np.dtype(f"{kind}{self.dtype.itemsize}")
        return Lanes(self.builder, self.builder.bitcast(self.value, vector_type(dtype, self.count)), dtype)

    def select(self, chosen: Any, otherwise: Any) -> Lanes:
        model = chosen if isinstance(chosen, Lanes) else otherwise
        values = model.like(chosen).value, model.like(otherwise).value
        return model.holding(self.builder.select(self.value, *values))

    def clamp(self, low: float, high: float) -> Lanes:
        """Limit to a range. NaN passes through."""
        capped = (self > high).select(high, self)
        return (capped < low).select(low, capped)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Lanes:
        return self.holding(self.builder.fneg(self.value)) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Lanes:
        return self._llvm("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def __pow__(self, exponent: Lanes) -> Lanes:
        return self._llvm("pow", exponent)

    def sqrt(self) -> Lanes:
        return self._llvm("sqrt")

    def sin(self) -> Lanes:
        return self._llvm("sin")

    def cos(self) -> Lanes:
        return self._llvm("cos")

    def exp(self) -> Lanes:
        info = np.finfo(self.dtype)
        # At these limits the power of two is exactly 0 or infinity. Halving it keeps the top octave finite.
        scale, rest = self.clamp(info.minexp * math.log(2), (info.maxexp + 1) * math.log(2))._split(shift=-1)
        return scale * rest._series([2 / math.factorial(k) for k in range(self._terms + 1)])

    def expm1(self) -> Lanes:
        """exp(x) - 1, accurate near zero, for |x| < 80."""
        scale, rest = self._split(shift=0)
        series = rest * rest._series([1 / math.factorial(k + 1) for k in range(self._terms)])
        return scale * series + (scale - 1)

    def log(self) -> Lanes:
        info = np.finfo(self.dtype)
        subnormal = self < float(info.tiny)
        bits = subnormal.select(self * 2.0**info.nmant, self).reinterpret("i")
        # Split into 2**exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
        root, one = (int(np.array(v, self.dtype).view(bits.dtype)) for v in (math.sqrt(0.5), 1))
        bits = bits + (one - root)
        exponent = ((bits >> info.nmant) - (info.maxexp - 1)).astype(self.dtype)
        exponent = subnormal.select(exponent - info.nmant, exponent)
        mantissa = ((bits & (2**info.nmant - 1)) + root).reinterpret("f")
        s = (mantissa - 1) / (mantissa + 1)
        series = s * (s * s)._series([2 / (2 * k + 1) for k in range(self._terms - 2)])
        finite = exponent * LN2_HIGH + (series + exponent * LN2_LOW)
        edge = (self == 0).select(-math.inf, (self < 0).select(math.nan, self))
        return ((self > 0) & (self < math.inf)).select(finite, edge)

    @property
    def _terms(self) -> int:
        return 7 if self.dtype.itemsize == 4 else 13

    def _split(self, shift: int) -> tuple[Lanes, Lanes]:
        """2**(n + shift) and r, where x = n log(2) + r and n is the nearest integer."""
        info = np.finfo(self.dtype)
        # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
        rounder = 1.5 * 2.0**info.nmant + (info.maxexp - 1 + shift)
        rounded = self * (1 / math.log(2)) + rounder
        n = rounded - rounder
        return (rounded.reinterpret("i") << info.nmant).reinterpret("f"), self - n * LN2_HIGH - n * LN2_LOW

    def _series(self, coefficients: Sequence[float]) -> Lanes:
        result = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = result * self + coefficient
        return result

    def _llvm(self, name: str, *others: Lanes) -> Lanes:
        name, values = f"llvm.{name}.{_suffix(self.dtype, self.count)}", [x.value for x in (self, *others)]
        return self.holding(call_symbol(self.builder, name, self.value.type, *values))
