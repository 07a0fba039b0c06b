"""Optimisers, with PyTorch's update rules and defaults. Each updates a parameter in one pass over memory."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from minigrad.backends.instructions import Builder
from minigrad.backends.layout import Array
from minigrad.core.convert import promote, tensor
from minigrad.core.executable import empty, evaluate, from_numpy, zeroed
from minigrad.core.tensor import Tensor, TensorLike
from minigrad.nn.module import Parameter
from minigrad.optim.updates import adam, rmsprop, sgd, sgd_momentum

Formula = Callable[..., Any]


@cache
def _update(formula: Formula) -> Callable[..., Array]:
    """For `evaluate`: a parameter's next values. The optimiser's own moments change in place."""

    def update(build: Builder, settings: Array, values: Array, gradient: Array, *moments: Array) -> Array:
        out = build.new(values.shape, values.dtype)
        scalars = [settings.restrided((), (), i) for i in range(settings.shape[0])]
        build.map(formula.__name__, [out, *moments], [values, gradient, *moments, *scalars])
        return out

    return update


def _check_range(high: float = math.inf, **settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value < high:
            raise ValueError(f"{name} must be at least 0{f' and below {high}' if high < math.inf else ''}, not {value}")


class Optimizer:
    """Changes parameters by their gradients. `lr` may be set between steps."""

    setting_names: Sequence[str] = ("weight_decay",)
    """The attributes, other than `lr`, that its `state_dict` keeps."""

    def __init__(self, parameters: Iterable[Parameter], lr: float, weight_decay: float) -> None:
        self.parameters = list({id(p): p for p in parameters}.values())
        if not self.parameters or not all(isinstance(p, Parameter) for p in self.parameters):
            raise TypeError("an optimiser takes one or more Parameters, such as model.parameters()")
        _check_range(lr=lr, weight_decay=weight_decay)
        self.lr, self.weight_decay = lr, weight_decay
        self._steps = [0] * len(self.parameters)
        self._moments: list[list[Tensor]] = [[] for _ in self.parameters]

    @property
    def moment_names(self) -> Sequence[str]:
        """The names of the running averages that it keeps for each parameter."""
        return ()

    def _rule(self, step: int) -> tuple[Formula, tuple[float, ...]]:
        """The formula for a parameter's `step`-th update, and its settings."""
        raise NotImplementedError

    def step(self) -> None:
        """Update every parameter that has a gradient and is not frozen."""
        rules: dict[tuple[int, np.dtype, str], tuple[Callable[..., Array], Array]] = {}
        for i, p in enumerate(self.parameters):
            if p.grad is None or p.node is None:
                continue
            gradient, device, moments = promote(p, p.grad)[1], p.storage.buffer.device, self._moments[i]
            if gradient.shape != p.shape:
                raise ValueError(f"a parameter of shape {p.shape} has a gradient of shape {gradient.shape}")
            if len(moments) != len(self.moment_names):
                moments[:] = [Tensor(zeroed(empty(p.shape, p.dtype, device))) for _ in self.moment_names]
            elif moments and (moments[0].dtype is not p.dtype or moments[0].storage.buffer.device != device):
                moments[:] = [tensor(m, p.dtype, device) for m in moments]
            self._steps[i] += 1
            if (key := (self._steps[i], p.dtype, device)) not in rules:
                formula, numbers = self._rule(self._steps[i])
                rules[key] = _update(formula), from_numpy(np.array(numbers), p.dtype, device)
            update, settings = rules[key]
            p.adopt(evaluate(update, [settings, p.storage, gradient.storage, *[m.storage for m in moments]]))

    def zero_grad(self) -> None:
        """Set every parameter's `grad` to None."""
        for p in self.parameters:
            p.grad = None

    def _setting_keys(self) -> dict[str, str]:
        """Each setting's name by its key. Keys name the class, because AdamW's settings mean other than Adam's."""
        return {"lr": "lr"} | {f"{type(self).__name__}.{name}": name for name in self.setting_names}

    def state_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of the settings, step counts and moments, in a form that `save` takes."""
        state = {key: np.array(getattr(self, name), np.float64) for key, name in self._setting_keys().items()}
        state["steps"] = np.array(self._steps)
        for i, moments in enumerate(self._moments):
            state |= {f"{i}.{name}": m.numpy() for name, m in zip(self.moment_names, moments)}
        return state

    def load_state_dict(self, state: Mapping[str, TensorLike]) -> None:
        """Continue from the `state_dict` of an optimiser of this class, with its settings. If a key or a shape is
        wrong, nothing changes."""
        loaded, wanted = copy.copy(self), {"lr": (), "steps": (len(self.parameters),)}
        for key, name in self._setting_keys().items():
            if key in state:  # release 0.1 saved only `lr`
                wanted[key], value = np.shape(getattr(self, name)), np.asarray(state[key]).tolist()
                setattr(loaded, name, tuple(value) if isinstance(value, list) else value)
        steps = np.ravel(state.get("steps", ())).tolist()
        keys = [[f"{i}.{name}" for name in loaded.moment_names if count] for i, count in enumerate(steps)]
        wanted |= {key: p.shape for p, own in zip(self.parameters, keys) for key in own}
        given = {key: np.shape(value) for key, value in state.items()}
        if wrong := sorted(key for key in wanted | given if wanted.get(key) != given.get(key)):
            raise ValueError(f"the state does not fit this {type(self).__name__}: see {', '.join(wrong)}")
        moments = [[tensor(state[key], p.dtype, p.device) for key in own] for p, own in zip(self.parameters, keys)]
        vars(self).update(vars(loaded), _steps=steps, _moments=moments)


class SGD(Optimizer):
    """Gradient descent, optionally with momentum."""

    setting_names = ("weight_decay", "momentum", "dampening", "nesterov")

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(parameters, lr, weight_decay)
        _check_range(momentum=momentum, dampening=dampening)
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov needs momentum and no dampening")
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov

    @property
    def moment_names(self) -> Sequence[str]:
        """With no momentum it keeps nothing."""
        return ("momentum_buffer",) if self.momentum else ()

    def _rule(self, step: int) -> tuple[Formula, tuple[float, ...]]:
        if not self.moment_names:
            return sgd, (self.lr, self.weight_decay)
        gain = 1 if step == 1 else 1 - self.dampening
        return sgd_momentum, (self.lr, self.weight_decay, self.momentum, gain, self.nesterov)


class Adam(Optimizer):
    """Adam. `weight_decay` is added to the gradient."""

    setting_names = ("weight_decay", "betas", "eps")
    moment_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, lr, weight_decay)
        _check_range(eps=eps)
        _check_range(1, beta1=betas[0], beta2=betas[1])
        self.betas, self.eps = betas, eps

    def _decay(self) -> tuple[float, float]:
        """The share of a parameter to add to its gradient, and the share of it to keep."""
        return self.weight_decay, 1

    def _rule(self, step: int) -> tuple[Formula, tuple[float, ...]]:
        beta1, beta2 = self.betas
        size, unbias = self.lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)
        return adam, (size, *self._decay(), 1 - beta1, 1 - beta2, unbias, self.eps)


class AdamW(Adam):
    """Adam with a `weight_decay` that shrinks the parameters directly."""

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay)

    def _decay(self) -> tuple[float, float]:
        return 0, 1 - self.lr * self.weight_decay


class RMSprop(Optimizer):
    """Divides each gradient by the root of its running mean square."""

    setting_names = ("weight_decay", "alpha", "eps", "momentum")
    moment_names = ("square_avg", "momentum_buffer")

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
    ) -> None:
        super().__init__(parameters, lr, weight_decay)
        _check_range(alpha=alpha, eps=eps, momentum=momentum)
        self.alpha, self.eps, self.momentum = alpha, eps, momentum

    def _rule(self, step: int) -> tuple[Formula, tuple[float, ...]]:
        return rmsprop, (self.lr, self.weight_decay, 1 - self.alpha, self.momentum, self.eps)
