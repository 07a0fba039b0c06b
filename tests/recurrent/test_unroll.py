"""A batch equals its rows, chunks equal the whole, and the fast loop equals the plain one, for every cell."""

import re
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
import rnn
from bench import cases
from bench.equations import CELLS, PUBLISHED
from bench.libraries.ours import UserCell
from minigrad import tree
from tests.helpers import ROOT, assert_close, assert_fast_equals_plain, normal, results_and_gradients


class MinimalGatedUnit(rnn.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.hidden_size = hidden_size
        self.gate = mg.nn.Linear(input_size + hidden_size, hidden_size)
        self.candidate = mg.nn.Linear(input_size + hidden_size, hidden_size)

    def initial_state(self, batch_size):
        return mg.zeros((batch_size, self.hidden_size))

    def forward(self, x, h):
        f = mg.sigmoid(self.gate(mg.concat([x, h], axis=-1)))
        h = (1 - f) * h + f * mg.tanh(self.candidate(mg.concat([x, f * h], axis=-1)))
        return h, h


class LearnedStart(rnn.GRUCell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.start = mg.nn.Parameter(normal(hidden_size))

    def initial_state(self, batch_size):
        return mg.broadcast_to(self.start, (batch_size, self.hidden_size))


MAKERS = {
    "rnn": rnn.RNNCell,
    "relu": lambda i, h: rnn.RNNCell(i, h, nonlinearity="relu"),
    "gru": rnn.GRUCell,
    "lstm": rnn.LSTMCell,
    "no bias": lambda i, h: rnn.LSTMCell(i, h, bias=False),
    "projected": lambda i, h: rnn.LSTMCell(i, h + 1, proj_size=h),
    "layer norm": rnn.LayerNormLSTMCell,
    "peephole": rnn.PeepholeLSTMCell,
    "minimal": MinimalGatedUnit,
    "learned start": LearnedStart,
    "with gates": lambda i, h: rnn.WithState(rnn.WithGates(rnn.LSTMCell(i, h))),
    "zoneout": lambda i, h: rnn.Zoneout(rnn.LSTMCell(i, h), 0.3),
    "dropout": lambda i, h: rnn.VariationalDropout(rnn.GRUCell(i, h), input=0.2, state=0.3, output=0.2),
    "user dropout": lambda i, h: rnn.VariationalDropout(MinimalGatedUnit(i, h), state=0.3),
}
every_cell = pytest.mark.parametrize("name", MAKERS)
both_loops = pytest.mark.parametrize("eager", [False, True])
both_ways = pytest.mark.parametrize("reverse", [False, True])


def make(name, input_size=3, hidden_size=4):
    return MAKERS[name](input_size, hidden_size).astype("float64")


def tracked(*shape):
    return mg.tensor(normal(*shape), requires_grad=True)


@every_cell
@settings(max_examples=8)
@given(st.data(), st.integers(1, 4), st.integers(1, 5), st.sampled_from([3, 4]), st.booleans(), st.booleans())
def test_gradients_and_the_plain_loop(name, data, batch, time, size, reverse, checkpoint):
    mg.seed(0)
    cell, x = make(name, 3, size), tracked(batch, time, 3)
    state = tree.map(lambda t: tracked(*t.shape), cell.initial_state(batch))
    lengths = data.draw(st.none() | st.lists(st.integers(0, time), min_size=batch, max_size=batch))
    resets = normal(batch, time) > 0.5 if data.draw(st.booleans()) else None
    options = {"lengths": lengths, "resets": resets, "reverse": reverse, "checkpoint": checkpoint}

    def run(cell, x, state, eager=False):
        mg.seed(2)
        return rnn.unroll(cell, x, state, eager=eager, **options)

    assert_fast_equals_plain(lambda eager: run(cell, x, state, eager), [x, *tree.leaves(state), *cell.parameters()])
    mg.check_gradients(run, cell, x, state)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_cells_run_as_step_programs(name):
    cell, x = (
        UserCell(CELLS[name], cases.weights(cases.Case("", name, (1, 1, 4))), 4).astype("float64"),
        tracked(3, 5, 4),
    )
    assert_fast_equals_plain(lambda eager: rnn.unroll(cell, x, lengths=[5, 1, 3], eager=eager), [x, *cell.parameters()])


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize(("batch", "time", "size"), [(37, 19, 70), (3, 100, 256)])
def test_wide_batches_on_any_number_of_threads(threads, count, batch, time, size):
    threads(count)
    cell, lengths = rnn.LSTMCell(size, size), np.random.default_rng(0).integers(time // 2, time + 1, batch)
    x = mg.randn((batch, time, size), requires_grad=True)
    assert_fast_equals_plain(lambda eager: rnn.unroll(cell, x, lengths=lengths, eager=eager), [x, *cell.parameters()])


@every_cell
@both_ways
def test_a_batch_equals_its_rows_alone(name, reverse):
    cell, x, lengths = make(name).eval(), normal(4, 5, 3), [3, 4, 0, 1]
    outputs, final = rnn.unroll(cell, x, lengths=lengths, reverse=reverse)
    for row, length in enumerate(lengths):
        own, state = x[row : row + 1, :length], None
        for t in range(length)[:: -1 if reverse else 1]:
            y, state = cell(own[:, t], state)
            assert_close(tuple(ys[row : row + 1, t] for ys in tree.leaves(outputs)), y)
        assert_close(tuple(s[row : row + 1] for s in tree.leaves(final)), state if length else cell.initial_state(1))
        assert all(ys.shape[1] == 5 and not ys.numpy()[row, length:].any() for ys in tree.leaves(outputs))


@every_cell
def test_chunks_equal_the_whole_and_detach_truncates(name):
    cell, x = make(name).eval(), tracked(2, 6, 3)
    first, state = rnn.unroll(cell, x[:, :4])
    second, final = rnn.unroll(cell, x[:, 4:], rnn.detach(state))
    assert_close((tree.map(lambda *ys: mg.concat(ys, axis=1), first, second), final), rnn.unroll(cell, x))
    tree.leaves(final)[0].sum().backward()
    assert not x.grad.numpy()[:, :4].any() and x.grad.numpy()[:, 4:].any()


def test_every_cell_and_option_gives_another_result():
    results = set()
    for name in set(MAKERS) - {"with gates"}:
        mg.seed(0)
        results.add(rnn.unroll(make(name), normal(2, 4, 3))[0].sum().item())
    assert len(results) == len(MAKERS) - 1


def test_layer_norm_and_peephole_equations():
    def sigmoid(v):
        return 1 / (1 + np.exp(-v))

    def norm(v):
        return (v - v.mean(1, keepdims=True)) / np.sqrt(v.var(1, keepdims=True) + 1e-5)

    x, h, c = normal(2, 3), normal(2, 4), normal(2, 4, seed=1)
    p = (cell := make("layer norm")).state_dict()
    i, f, g, o = np.split(norm(x @ p["weight_ih"].T) + norm(h @ p["weight_hh"].T) + p["bias_ih"] + p["bias_hh"], 4, 1)
    new = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    assert_close(cell(x, (h, c))[1], (sigmoid(o) * np.tanh(norm(new)), new))
    p = (cell := make("peephole")).state_dict()
    i, f, g, o = np.split(x @ p["weight_ih"].T + h @ p["weight_hh"].T + p["bias_ih"] + p["bias_hh"], 4, 1)
    new = sigmoid(f + p["weight_cf"] * c) * c + sigmoid(i + p["weight_ci"] * c) * np.tanh(g)
    assert_close(cell(x, (h, c))[1], (sigmoid(o + p["weight_co"] * new) * np.tanh(new), new))


@both_loops
@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3)])
def test_nothing_to_do(shape, eager):
    start = rnn.LSTMState(tracked(shape[0], 4), tracked(shape[0], 4))
    outputs, final = rnn.unroll(make("lstm"), np.zeros(shape), start, eager=eager)
    assert outputs.shape == (*shape[:2], 4)
    assert_close(final, start)


@pytest.mark.parametrize(
    ("lengths", "named"), [([5, 2], "is 5"), ([2.9, 1.2], "is 2.9"), ([-1, 2], "is -1"), ([1], r"\(1,\)")]
)
def test_a_bad_length_is_named(lengths, named):
    with pytest.raises(ValueError, match=named):
        rnn.unroll(make("gru"), normal(2, 3, 3), lengths=lengths)


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"\[3, 4\].*\[2, 4\]"):
        rnn.unroll(make("gru"), normal(2, 3, 3), normal(3, 4))
    with pytest.raises(ValueError, match=r"\(batch, time, 3\), not \(2, 3\)"):
        rnn.unroll(make("gru"), normal(2, 3))
    with pytest.raises(ValueError, match="expected 3 input features"):
        rnn.unroll(make("gru"), normal(2, 3, 7))
    with pytest.raises(ValueError, match=r"resets must have shape \(2, 3\)"):
        rnn.unroll(make("gru"), normal(2, 3, 3), resets=[True, False])


@both_loops
@both_ways
def test_a_reset_makes_separate_runs(reverse, eager):
    cell, x, start = make("learned start"), tracked(1, 4, 3), tracked(1, 4)

    def separately():
        halves = [
            rnn.unroll(cell, x[:, 2 * i : 2 * i + 2], start if i == reverse else None, reverse=reverse) for i in (0, 1)
        ]
        return mg.concat([halves[0][0], halves[1][0]], axis=1), halves[not reverse][1]

    def cut(resets, lengths=None):
        return rnn.unroll(cell, x, start, resets=resets, lengths=lengths, reverse=reverse, eager=eager)

    inputs = [x, start, *cell.parameters()]
    assert_close(results_and_gradients(lambda: cut([[0, 0, 1, 0]]), inputs), results_and_gradients(separately, inputs))
    assert_close(
        cut([[1, 0, 0, 1]], [3]), rnn.unroll(cell, x, start if reverse else None, lengths=[3], reverse=reverse)
    )


class Fragile(rnn.Cell):
    """Any padding that reached it would give NaN or an error."""

    hidden_size = 3

    def __init__(self):
        self.table, self.mix = mg.nn.Embedding(5, 3), mg.nn.Linear(3, 3)

    def forward(self, inputs, h):
        x, ids = inputs
        h = mg.tanh(self.mix(mg.log(x) + self.table(ids) + h))
        return h, h


@both_loops
@both_ways
def test_padding_is_never_read(reverse, eager):
    cell, lengths = Fragile(), np.array([2, 0, 4])
    real = np.arange(4) < lengths[:, None]

    def run(filler, bad_id):
        x = mg.tensor(np.where(real[..., None], np.exp(normal(3, 4, 3)), filler), "float32", requires_grad=True)
        inputs = x, np.where(real, 2, bad_id)
        return results_and_gradients(
            lambda: rnn.unroll(cell, inputs, lengths=lengths, reverse=reverse, eager=eager), [x, *cell.parameters()]
        )

    assert_close(run(np.nan, -1), run(1.0, 0))
    assert_close(run(0.0, 99), run(1.0, 0))


@both_loops
def test_recurrent_dropout_has_one_mask_for_each_call(eager):
    cell, x = rnn.VariationalDropout(rnn.GRUCell(3, 40), output=0.5), normal(4, 6, 3)
    first, second = (rnn.unroll(cell, x, eager=eager)[0].numpy() == 0 for _ in range(2))
    assert (first == first[:, :1]).all() and (first != second).any() and (first[0] != first[1]).any()
    assert rnn.unroll(cell.eval(), x, eager=eager)[0].numpy().all()


def test_state_dropout_leaves_a_grus_memory_bounded():
    cell = rnn.VariationalDropout(rnn.GRUCell(3, 8), state=0.5)
    mg.nn.init.constant(cell.cell.bias_hh, 4)
    assert abs(rnn.unroll(cell, normal(4, 200, 3))[0]).max() <= 1


def test_zoneout_keeps_units():
    cell = rnn.Zoneout(rnn.GRUCell(3, 50), 0.3)
    h = rnn.unroll(cell, normal(20, 10, 3))[0].numpy()
    assert (h[:, 1:] == h[:, :-1]).mean() == pytest.approx(0.3, abs=0.03)
    assert_close(cell.eval()(normal(2, 3))[0], 0.7 * cell.cell(normal(2, 3))[0])


def test_gates_and_states_on_request():
    ((outputs, gates), states), final = rnn.unroll(make("with gates"), normal(2, 5, 3))
    assert_close((states.h, states.c[:, -1], gates.output * mg.tanh(states.c)), (outputs, final.c, outputs))
    assert rnn.explain(make("with gates"), normal(2, 5, 3)).count("sigmoid(") == 3


def test_a_stock_cell_never_runs_a_stale_trace():
    class Scaled(rnn.RNNCell):
        factors = (1.0,)

        def forward(self, x, h):
            return super().forward(x * self.factors[0], h)

    x, stock, subclass = normal(2, 3, 3), rnn.RNNCell(3, 4), Scaled(3, 4)
    for cell, change in [
        (stock, lambda: stock.weight_hh.assign(normal(4, 4))),
        (stock, lambda: setattr(stock, "weight_ih", mg.nn.Parameter(normal(4, 3)))),
        (stock, lambda: setattr(stock, "nonlinearity", "relu")),
        (stock, lambda: setattr(stock, "bias_ih", None)),
        (stock, lambda: setattr(stock, "forward", lambda x, h: (h, h))),
        (subclass, lambda: setattr(Scaled, "factors", (2.0,))),
    ]:
        before = rnn.unroll(cell, x)[0]
        change()
        assert_close(after := rnn.unroll(cell, x)[0], rnn.unroll(cell, x, eager=True)[0])
        assert not np.allclose(before, after)


def test_a_weight_computed_for_each_call_learns_and_is_not_kept():
    cell, x = rnn.GRUCell(3, 4), normal(2, 3, 3)
    raw = cell.weight_hh

    def run(eager):
        cell.weight_hh = mg.nn.Dropout()(raw)
        return rnn.unroll(cell, x, eager=eager)

    assert_fast_equals_plain(run, [raw])
    run(False)
    dropped, cell.weight_hh = weakref.ref(cell.weight_hh), raw
    assert dropped() is None


def test_freezing_and_using_one_cell_twice():
    cell, x = make("gru", 4, 4), tracked(4, 3, 4)
    for frozen in False, True:
        cell.weight_hh.requires_grad = not frozen
        assert_fast_equals_plain(
            lambda eager: rnn.unroll(cell, *rnn.unroll(cell, x), eager=eager), [x, *cell.parameters()]
        )
        assert (cell.weight_hh.grad is None) == frozen


@pytest.mark.parametrize(("name", "products"), [("lstm", 1), ("minimal", 2)])
def test_only_the_recurrent_products_run_at_every_step(name, products):
    plan = rnn.explain(make(name), tracked(2, 3, 3))
    steps = re.findall(r"at every step\n((?:    .*\n)+)", plan)
    assert [lines.count("matmul") for lines in steps] == [products, products]
    assert plan.count("matmul") == 6 * products


def test_no_code_below_rnn_names_a_cell():
    sources = list((ROOT / "minigrad").rglob("*.py"))
    assert sources and not [path for path in sources if re.search(r"(?i)lstm|\bgru|\brnn\b", path.read_text("utf-8"))]
