"""Cells: the equations of one step, in public tensor ops. None has a kernel or a backward pass of its own."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import Tensor, tree
from minigrad.nn import Parameter, check_sizes, linear


class Cell(mg.nn.Module):
    """One step of a recurrence. Subclasses define `forward(x, state) -> (output, next state)`.

    Input, output and state are (batch, ...) tensors, or tuples, lists and dicts of them.
    """

    hidden_size: int

    def initial_state(self, batch_size: int) -> tree.Tree:
        """The state before the first step: by default, zeros (batch_size, hidden_size)."""
        if not hasattr(self, "hidden_size"):
            raise NotImplementedError(f"{type(self).__name__} needs a hidden_size or an initial_state method")
        return mg.zeros((batch_size, self.hidden_size))

    def trace_key(self) -> Hashable:
        """The `key` for `minigrad.scan`. With None, the cell is traced at every call."""
        return None

    def __call__(self, x: tree.Tree, state: tree.Tree = None) -> tuple[tree.Tree, tree.Tree]:
        """One step, from the initial state if none is given. Returns (output, next state)."""
        if state is None or not all(isinstance(leaf, Tensor) for leaf in tree.leaves((x, state))):
            x, state, _ = prepare(self, x, state)
        return self.forward(x, state)


def prepare(cell: Cell, x: tree.Tree, state: tree.Tree) -> tuple[tree.Tree, tree.Tree, tree.Tree]:
    """The input, the checked state and the initial state, as tensors in the cell's dtype and on its device."""
    model = cell.first_parameter()
    if model is None:
        dtype, device = None, next((t.device for t in tree.leaves((x, state)) if isinstance(t, Tensor)), None)
    else:
        dtype, device = model.dtype, model.device

    def convert(data: Any) -> Tensor:
        if isinstance(data, Tensor):
            return data
        return mg.tensor(data, dtype if np.asarray(data).dtype.kind == "f" else None, device)

    def conform(data: Any) -> Tensor:
        t = convert(data).to(place)
        return t if dtype is None or t.dtype is dtype or t.dtype.kind != "f" else t.astype(dtype)

    x = tree.map(convert, x)
    inputs = tree.leaves(x)
    if not inputs or not inputs[0].shape:
        raise ValueError("a cell's input must have the batch as its first axis")
    dtype, place = dtype or next((t.dtype for t in inputs if t.dtype.kind == "f"), None), inputs[0].device
    initial = tree.map(conform, mg.on_device(place).run(cell.initial_state, inputs[0].shape[0]))
    if state is None:
        return x, initial, initial
    state = tree.map(convert, state)
    given, wanted = (tree.map(lambda t: list(t.shape), s) for s in (state, initial))
    if given != wanted:
        raise ValueError(f"the state has shape {given}, but {type(cell).__name__} needs {wanted} for this input")
    return x, tree.map(lambda like, t: t if t.dtype.kind == "f" else t.astype(like.dtype), initial, state), initial


class GatedCell(Cell):
    """A cell in two halves, with PyTorch's parameters: `gates` reads the input and the state, and `update`
    makes the next state from the gates."""

    def __init__(self, input_size: int, hidden_size: int, gates: int, bias: bool, fed_back: int = 0) -> None:
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size = input_size, hidden_size
        self.weight_ih = self._parameter(gates * hidden_size, input_size)
        self.weight_hh = self._parameter(gates * hidden_size, fed_back or hidden_size)
        self.bias_ih = self._parameter(gates * hidden_size) if bias else None
        self.bias_hh = self._parameter(gates * hidden_size) if bias else None

    def _parameter(self, *shape: int) -> Parameter:
        bound = 1 / math.sqrt(self.hidden_size)
        return mg.nn.init.uniform(Parameter(np.zeros(shape)), -bound, bound)

    def _open_second_gate(self, amount: float) -> None:
        """In an LSTM and a GRU alike, that is the gate which keeps the old state."""
        if amount:
            if self.bias_hh is None:
                raise ValueError("forget_bias needs bias=True")
            self.bias_hh.assign(self.bias_hh + amount * (np.arange(len(self.bias_hh)) // self.hidden_size == 1))

    @property
    def _bias(self) -> Tensor | None:
        return None if self.bias_ih is None or self.bias_hh is None else self.bias_ih + self.bias_hh

    def _affine(self, x: Tensor, h: Tensor) -> Tensor:
        return linear(x, self.weight_ih, self._bias) + linear(h, self.weight_hh)

    def gates(self, x: Tensor, state: Any) -> Any:
        """A named tuple of (batch, hidden_size) activations."""
        raise NotImplementedError

    def update(self, gates: Any, state: Any) -> tuple[Tensor, Any]:
        """The output and the next state."""
        raise NotImplementedError

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        return self.update(self.gates(x, state), state)

    def trace_key(self) -> Hashable:
        # Only these exact classes make the promise: a subclass may read anything. A weight that is computed
        # anew for each call must not be remembered either.
        kind, held = type(self), vars(self).values()
        unchanging = {Parameter, int, bool, np.int64, str, type(None)}
        if kind not in (RNNCell, GRUCell, LSTMCell) or not unchanging.issuperset(map(type, held)):
            return None
        return kind.forward, kind.gates, kind.update, *[id(v) if type(v) is Parameter else v for v in held]


class RNNGates(NamedTuple):
    activation: Tensor


class RNNCell(GatedCell):
    """h' = tanh(W x + U h + b), or relu. x is (batch, input_size); h and the output are (batch, hidden_size)."""

    def __init__(self, input_size: int, hidden_size: int, *, bias: bool = True, nonlinearity: str = "tanh") -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        super().__init__(input_size, hidden_size, 1, bias)
        self.nonlinearity = nonlinearity

    def gates(self, x: Tensor, state: Tensor) -> RNNGates:
        return RNNGates({"tanh": mg.tanh, "relu": mg.relu}[self.nonlinearity](self._affine(x, state)))

    def update(self, gates: RNNGates, state: Tensor) -> tuple[Tensor, Tensor]:
        return gates.activation, gates.activation


class GRUGates(NamedTuple):
    reset: Tensor
    update: Tensor
    candidate: Tensor


class GRUCell(GatedCell):
    """A gated recurrent unit. x is (batch, input_size); h and the output are (batch, hidden_size). `forget_bias` is
    added to the update gate's first bias: the cell starts out remembering about exp(forget_bias) steps."""

    def __init__(self, input_size: int, hidden_size: int, *, bias: bool = True, forget_bias: float = 0.0) -> None:
        super().__init__(input_size, hidden_size, 3, bias)
        self._open_second_gate(forget_bias)

    def gates(self, x: Tensor, state: Tensor) -> GRUGates:
        x_reset, x_update, x_new = mg.split(linear(x, self.weight_ih, self.bias_ih), 3, axis=-1)
        h_reset, h_update, h_new = mg.split(linear(state, self.weight_hh, self.bias_hh), 3, axis=-1)
        reset = mg.sigmoid(x_reset + h_reset)
        return GRUGates(reset, mg.sigmoid(x_update + h_update), mg.tanh(x_new + reset * h_new))

    def update(self, gates: GRUGates, state: Tensor) -> tuple[Tensor, Tensor]:
        h = gates.candidate + gates.update * (state - gates.candidate)
        return h, h


class LSTMState(NamedTuple):
    """The output h (batch, proj_size or hidden_size) and the memory c (batch, hidden_size)."""

    h: Tensor
    c: Tensor


class LSTMGates(NamedTuple):
    input: Tensor
    forget: Tensor
    candidate: Tensor
    output: Tensor


class LSTMCell(GatedCell):
    """Long short-term memory. x is (batch, input_size), the state is an `LSTMState`, and the output is its h.
    With `proj_size`, h is projected down to that size. `forget_bias` is added to the forget gate's first bias."""

    def __init__(
        self, input_size: int, hidden_size: int, *, bias: bool = True, proj_size: int = 0, forget_bias: float = 0.0
    ) -> None:
        if proj_size:
            check_sizes(proj_size=proj_size)
        super().__init__(input_size, hidden_size, 4, bias, proj_size)
        self._open_second_gate(forget_bias)
        self.proj_size = proj_size
        self.weight_hr = self._parameter(proj_size, hidden_size) if proj_size else None

    def initial_state(self, batch_size: int) -> LSTMState:
        c = mg.zeros((batch_size, self.hidden_size))
        return LSTMState(mg.zeros((batch_size, self.proj_size)) if self.proj_size else c, c)

    def gates(self, x: Tensor, state: LSTMState) -> LSTMGates:
        i, f, g, o = mg.split(self._preactivations(x, state), 4, axis=-1)
        return LSTMGates(mg.sigmoid(i), mg.sigmoid(f), mg.tanh(g), mg.sigmoid(o))

    def update(self, gates: LSTMGates, state: LSTMState) -> tuple[Tensor, LSTMState]:
        c = gates.forget * state[1] + gates.input * gates.candidate
        h = gates.output * self._squash(c)
        h = h if self.weight_hr is None else linear(h, self.weight_hr)
        return h, LSTMState(h, c)

    def _preactivations(self, x: Tensor, state: LSTMState) -> Tensor:
        return self._affine(x, state[0])

    def _squash(self, c: Tensor) -> Tensor:
        return mg.tanh(c)


class LayerNormLSTMCell(LSTMCell):
    """An `LSTMCell` that normalises both projections, and the memory on its way out (Ba et al., 2016)."""

    def __init__(self, input_size: int, hidden_size: int, *, bias: bool = True, **options: Any) -> None:
        super().__init__(input_size, hidden_size, bias=bias, **options)
        self.norm_ih, self.norm_hh = (mg.nn.LayerNorm(4 * hidden_size, bias=False) for _ in range(2))
        self.norm_c = mg.nn.LayerNorm(hidden_size, bias=bias)

    def _preactivations(self, x: Tensor, state: LSTMState) -> Tensor:
        from_input, bias = self.norm_ih(linear(x, self.weight_ih)), self._bias
        return (from_input if bias is None else from_input + bias) + self.norm_hh(linear(state[0], self.weight_hh))

    def _squash(self, c: Tensor) -> Tensor:
        return mg.tanh(self.norm_c(c))


class PeepholeLSTMCell(LSTMCell):
    """An `LSTMCell` whose gates also see the memory: the input and forget gates the old one, and the output
    gate the new one (Gers and Schmidhuber, 2000)."""

    def __init__(self, input_size: int, hidden_size: int, **options: Any) -> None:
        super().__init__(input_size, hidden_size, **options)
        self.weight_ci, self.weight_cf, self.weight_co = (self._parameter(hidden_size) for _ in range(3))

    def gates(self, x: Tensor, state: LSTMState) -> LSTMGates:
        h, c = state
        i, f, g, o = mg.split(self._affine(x, h), 4, axis=-1)
        i, f, g = mg.sigmoid(i + self.weight_ci * c), mg.sigmoid(f + self.weight_cf * c), mg.tanh(g)
        return LSTMGates(i, f, g, mg.sigmoid(o + self.weight_co * (f * c + i * g)))
