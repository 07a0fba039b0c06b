"""JAX: a jitted, time-major `lax.scan` with the input projection hoisted. A ragged batch runs padded."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from bench import cases
from bench.equations import CELLS

FUNCTIONS = SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("tanh", "exp", "maximum")},
    sigmoid=jax.nn.sigmoid,
    split=partial(jnp.split, axis=-1),
    layer_norm=lambda x, gain: jax.nn.standardize(x, epsilon=1e-5) * gain,
)


def _setup(case):
    equations, (x, g, _) = CELLS[case.name], cases.sequences(case)

    def forward(p, x):
        def step(state, projected):
            state = equations.step(FUNCTIONS, p, projected, *state)
            return state, state[0]

        return jax.lax.scan(step, (jnp.zeros(x.shape[1:]),) * equations.states, equations.project(FUNCTIONS, p, x))[1]

    return forward, *jax.device_put((cases.weights(case), x.swapaxes(0, 1).copy(), g.swapaxes(0, 1).copy()))


def train(case):
    forward, p, x, g = _setup(case)
    gradients = jax.jit(lambda p, x, g: jax.vjp(forward, p, x)[1](g))

    def run():
        dp, dx = jax.block_until_ready(gradients(p, x, g))
        return np.asarray(dx).swapaxes(0, 1), dp["weight_hh"]

    return {"JAX": run}


def penalty(case):
    forward, p, x, g = _setup(case)

    def loss(p, x, g):
        return cases.unit_norm_penalty(jax.grad(lambda x: (forward(p, x) * g).sum())(x), (0, 2))

    gradients = jax.jit(jax.grad(loss))
    return {"JAX": lambda: (jax.block_until_ready(gradients(p, x, g))["weight_hh"],)}


def infer(case):
    forward, p, x, _ = _setup(case)
    forward = jax.jit(forward)
    return {"JAX": lambda: (np.asarray(forward(p, x)).swapaxes(0, 1),)}
