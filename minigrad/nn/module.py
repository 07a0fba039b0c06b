"""Parameters, and the modules that hold them."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from minigrad.backends.layout import FLOAT32, Array
from minigrad.core.convert import check_dtype, tensor
from minigrad.core.mode import Setting, mode
from minigrad.core.tensor import Tensor, TensorLike


class Parameter(Tensor):
    """A tensor that training changes. `requires_grad = False` freezes it."""

    __slots__ = ()

    def __init__(self, data: TensorLike, dtype: DTypeLike = FLOAT32, requires_grad: bool = True) -> None:
        super().__init__(tensor(data, dtype).storage)
        self.adopt(self.storage)
        self.requires_grad = requires_grad

    def assign(self, value: TensorLike) -> None:
        """Replace the values with others of the same shape. Results already computed keep the old ones."""
        new = tensor(value, self.dtype, self.device)
        if new.shape != self.shape:
            raise ValueError(f"cannot assign shape {new.shape} to a parameter of shape {self.shape}")
        self.adopt(new.storage)

    def adopt(self, storage: Array) -> None:
        """Take over fresh, dense storage. The old storage is never written, so it needs no version number."""
        storage.buffer.packs = {}
        self.storage, self.dtype = storage, storage.dtype

    def _refuse_in_place(self, other: Any) -> NoReturn:
        raise TypeError("`p -= x` would only rebind the name; change a parameter with p.assign(p - x)")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_in_place

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.detach(), self.dtype, self.requires_grad)


class Module:
    """A function with parameters. It finds them, and other modules, in its attributes and in lists, tuples
    and dicts of them."""

    _training = True

    @property
    def training(self) -> bool:
        """Whether dropout is on: set by `train` and `eval`, and always False under `inference`."""
        return self._training and not mode.inferring

    @training.setter
    def training(self, on: bool) -> None:
        self._training = on

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def members(self) -> Iterator[tuple[str, Parameter | Module]]:
        """The parameters and modules that this one holds directly. Override it to rename them."""
        for name, value in vars(self).items():
            yield from _search(name, value)

    def _walk(self, prefix: str = "", inside: tuple[Module, ...] = ()) -> Iterator[tuple[str, Parameter]]:
        """Every parameter, under every name that it has."""
        for name, member in self.members():
            if isinstance(member, Parameter):
                yield prefix + name, member
            elif member is not self and member not in inside:
                yield from member._walk(f"{prefix}{name}.", (*inside, self))

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each parameter with its dotted name. A shared one appears once."""
        first: dict[int, tuple[str, Parameter]] = {}
        for name, parameter in self._walk():
            first.setdefault(id(parameter), (name, parameter))
        return list(first.values())

    def parameters(self) -> list[Parameter]:
        """Each parameter once."""
        return [parameter for _, parameter in self.named_parameters()]

    def first_parameter(self) -> Parameter | None:
        """The first float parameter, if there is one. It shows the module's dtype and device."""
        for value in vars(self).values():  # cells ask at every call, and most have one of their own
            if type(value) is Parameter and value.dtype.kind == "f":
                return value
        return next((parameter for _, parameter in self._walk() if parameter.dtype.kind == "f"), None)

    def modules(self) -> list[Module]:
        """This module and every module inside it, each once."""
        found = [self]
        for module in found:
            for name, value in vars(module).items():
                for _, member in _search(name, value):
                    if isinstance(member, Module) and member not in found:
                        found.append(member)
        return found

    def state_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of the parameters. As in PyTorch, a shared one appears under each of its names."""
        return {name: parameter.numpy() for name, parameter in self._walk()}

    def load_state_dict(self, state: Mapping[str, TensorLike]) -> None:
        """Take the parameters' values from `state`. If a key or a shape is wrong, nothing changes."""
        names = dict(self._walk())
        values: dict[Parameter, tuple[str, Tensor]] = {}
        problems = [f"unexpected key {name!r}" for name in state if name not in names]
        for name, parameter in names.items():
            if name in state:
                value = tensor(state[name], parameter.dtype, parameter.device)
                other, earlier = values.setdefault(parameter, (name, value))
                if value.shape != parameter.shape:
                    problems.append(f"{name!r} has shape {value.shape}, not {parameter.shape}")
                elif value is not earlier and not np.array_equal(value, earlier, equal_nan=True):
                    problems.append(f"{name!r} and {other!r} are one parameter, but have different values")
        problems += [f"missing key {name!r}" for name, parameter in names.items() if parameter not in values]
        if problems:
            raise ValueError(f"the state does not fit this {type(self).__name__}: {'; '.join(problems)}")
        for parameter, (_, value) in values.items():
            parameter.adopt(value.storage)

    def zero_grad(self) -> None:
        """Set every parameter's `grad` to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, on: bool = True) -> Self:
        """Turn dropout on, or off, here and in every module inside."""
        for module in self.modules():
            module.training = on
        return self

    def eval(self) -> Self:
        """Turn dropout off."""
        return self.train(False)

    def to(self, device: str) -> Self:
        """Move the parameters and their gradients to `device`, in place."""
        moved = [(parameter, parameter.detach().to(device)) for parameter in self.parameters()]
        for parameter, values in moved:
            if values.storage is not parameter.storage:
                parameter.adopt(values.storage)
                parameter.grad = None if parameter.grad is None else parameter.grad.to(device)
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert the float parameters and their gradients to float32 or float64, in place."""
        dtype = check_dtype(dtype)
        if dtype.kind != "f":
            raise TypeError(f"a module is float32 or float64, not {dtype}")
        for parameter in self.parameters():
            if parameter.dtype.kind == "f":
                parameter.adopt(tensor(parameter, dtype).storage)
                parameter.grad = None if parameter.grad is None else parameter.grad.astype(dtype)
        return self

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        """Its settings and its own parameters' shapes, and then a line for each module inside."""
        own = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        held = [entry for name, value in own.items() for entry in _search(name, value)]
        parts = [f"{name}={value!r}" for name, value in own.items() if isinstance(value, int | float | str) and value]
        parts += [f"{name}: {member.shape}" for name, member in held if isinstance(member, Parameter)]
        inner = "".join(f"\n{name}: {member!r}" for name, member in held if isinstance(member, Module))
        return f"{type(self).__name__}({', '.join(parts)}" + inner.replace("\n", "\n  ") + ("\n)" if inner else ")")


def inference() -> Any:
    """A context, or decorator, in which this thread records no gradients and sees every module as after `eval()`. It
    changes no module, so threads may share one."""
    return Setting(inferring=True, recording=False)


def has_forward_of(module: Any, base: type[Module]) -> bool:
    """Whether calling `module` runs the `forward` of `base`, and no code of a subclass or of its own. Only then may a
    shortcut use its weights in place of calling it."""
    forward = getattr(getattr(module, "forward", None), "__func__", None)
    return forward is base.forward and type(module).__call__ is base.__call__


def _search(name: str, value: Any) -> Iterator[tuple[str, Parameter | Module]]:
    if isinstance(value, (Parameter, Module)):
        yield name, value
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (Parameter, Module, list, tuple, dict)):
                yield from _search(f"{name}.{key}", item)
