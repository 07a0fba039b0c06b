"""The faster ways round: bfloat16 products, look-up tables, chunked losses and the thread count."""

import itertools

import numpy as np
import pytest

import minigrad as mg
import rnn
from minigrad.backends.cpu import HAS_BFLOAT16
from minigrad.backends.cpu.cores import usable_cores
from minigrad.nn import losses
from tests.helpers import assert_close, assert_fast_equals_plain, normal, results_and_gradients


def rounded(x):
    """To the nearest bfloat16."""
    bits = x.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU has no bfloat16 products")
@pytest.mark.parametrize("shape", [(16, 2, 2), (17, 33, 70), (301, 1025, 131), (50, 512, 64), (49, 3, 200)])
def test_bfloat16_rounds_the_operands_and_nothing_else(shape):
    a, b = normal(*shape[:2], dtype="float32"), normal(*shape[1:], seed=1, dtype="float32")
    for left, right in itertools.product([mg.tensor(a), mg.tensor(a.T).T], [mg.tensor(b), mg.nn.Parameter(b.T).T]):
        with mg.precision("bfloat16"):
            assert_close(left @ right, rounded(a).astype(float) @ rounded(b))
        assert_close(left @ right, a @ b)


def test_bfloat16_changes_nothing_on_a_cpu_without_it(monkeypatch):
    monkeypatch.setattr("minigrad.backends.cpu.HAS_BFLOAT16", False)
    a, b = mg.tensor(normal(53, 29, dtype="float32")), mg.nn.Parameter(normal(31, 29))
    np.testing.assert_array_equal(mg.precision("bfloat16")(mg.matmul)(a, b.T), a @ b.T)


def test_bfloat16_in_a_loop_is_close_and_leaves_no_trace(device):
    batch, time, size = (33, 7, 41) if device == "cpu" else (2, 2, 2)
    layer, x = rnn.LSTM(size, size), mg.tensor(normal(batch, time, size), mg.float32, requires_grad=True)
    lengths, tracked = np.arange(batch) % time + 1, [x, *layer.parameters()]

    def run():
        return results_and_gradients(lambda: layer(x, lengths=lengths)[0], tracked)

    exact, narrow, again = run(), mg.precision("bfloat16")(run)(), run()
    assert_close(narrow, exact, 1e-2)
    assert_close(again, exact, 1e-6)
    assert np.allclose(narrow[1][1], exact[1][1], atol=1e-4) == (device == "cuda" or not HAS_BFLOAT16)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="'half'"):
        mg.precision("half")


class Joining(rnn.Cell):
    hidden_size = 3

    def __init__(self):
        self.both, self.gate = mg.nn.Linear(7, 3), mg.nn.Linear(4, 3)

    def forward(self, x, h):
        h = mg.tanh(self.both(mg.concat([h, x], axis=-1))) * mg.sigmoid(self.gate(x.detach())) + x[:, :3]
        return h, h


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("make", [lambda: rnn.LSTMCell(4, 3), lambda: rnn.GRUCell(4, 3), Joining])
def test_embedded_tokens_give_the_plain_loop_s_results(make, checkpoint):
    embedding, cell, ids = mg.nn.Embedding(5, 4), make(), np.arange(24).reshape(4, 6) % 5
    for _ in range(2):
        assert_fast_equals_plain(
            lambda eager: rnn.unroll(cell, embedding(ids), lengths=[6, 0, 3, 5], checkpoint=checkpoint, eager=eager),
            [embedding.weight, *cell.parameters()],
        )
        mg.nn.init.normal(embedding.weight)


def test_a_small_vocabulary_s_projection_leaves_the_loop():
    cell = rnn.RNNCell(4, 3)

    def products(count):
        embedding = mg.nn.Embedding(count, 4)
        plan = mg.explain(lambda i, h: cell(embedding(i), h), np.zeros((4, 6), int), mg.zeros((4, 3)))
        return plan.partition("backward")[0].count("matmul")

    assert (products(5), products(500)) == (1, 2)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_never_looked_up_has_no_effect(bad):
    embedding, cell, ids = mg.nn.Embedding(5, 4), rnn.LSTMCell(4, 3), np.arange(24).reshape(4, 6) % 4
    embedding.weight.assign(mg.where(np.arange(5)[:, None] == 4, bad, embedding.weight))
    tracked = [embedding.weight, *cell.parameters()]
    _, gradients = assert_fast_equals_plain(lambda eager: rnn.unroll(cell, embedding(ids), eager=eager), tracked)
    assert all(np.isfinite(g.numpy()).all() for g in gradients)


def test_embedded_tokens_have_second_derivatives():
    model, ids = mg.nn.Sequential(mg.nn.Embedding(3, 4), rnn.GRU(4, 3)).astype("float64"), np.arange(12) % 3
    mg.check_gradients(lambda model: model(ids.reshape(2, 6))[0], model, order=2)


def test_embedded_tokens_stay_what_they_were():
    embedding, cell, ids = mg.nn.Embedding(2, 4), rnn.RNNCell(4, 3), np.arange(12).reshape(2, 6) % 2
    kept, late, stale = (embedding(ids) for _ in range(3))
    with mg.no_grad():
        untracked = embedding(ids)
    rnn.unroll(cell, untracked)[0].sum().backward()
    assert embedding.weight.grad is None
    kept.retain_grad()
    rnn.unroll(cell, kept)[0].sum().backward()
    assert kept.grad.shape == kept.shape
    wanted = rnn.unroll(cell, late)
    with pytest.raises(RuntimeError, match="before they go into a loop"):
        late.retain_grad()
    mg.nn.init.zeros(embedding.weight)
    assert_close(rnn.unroll(cell, stale), wanted)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("kept", [0, 1, 11])
def test_the_chunked_loss_is_the_plain_one(reduction, kept, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 1)
    monkeypatch.setattr(losses, "ROWS_THAT_REPAY_A_CHUNK", 3)
    layer, x = mg.nn.Linear(5, 1200).astype(mg.float64), mg.tensor(normal(3, 4, 5), requires_grad=True)
    targets, tracked = np.arange(12).reshape(3, 4) * 100, [x, *layer.parameters()]
    options = {"ignore_index": 300, "label_smoothing": 0.1, "mask": targets < 100 * kept, "reduction": reduction}
    wanted = results_and_gradients(lambda: mg.nn.cross_entropy(layer(x), targets, **options), tracked)
    assert_close(
        results_and_gradients(lambda: mg.nn.linear_cross_entropy(x, layer, targets, **options), tracked), wanted
    )
    with mg.no_grad():
        assert_close(mg.nn.linear_cross_entropy(x, layer, targets, **options), wanted[0])
    mg.check_gradients(lambda x, layer: mg.nn.linear_cross_entropy(x, layer, targets, **options), x, layer, order=2)


class Cooled(mg.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 5


class Called(mg.nn.Linear):
    def __call__(self, x):
        return self.forward(x) * 5


@pytest.mark.parametrize("classes", [999, 1000])
def test_no_shortcut_skips_a_layers_own_code(classes):
    patched, x, targets = mg.nn.Linear(4, classes), normal(2, 3, 4), np.arange(6).reshape(2, 3)
    patched.forward = lambda x: mg.nn.Linear.forward(patched, x) * 5
    for layer in Cooled(4, classes), Called(4, classes), patched, mg.nn.Sequential(patched):
        assert_close(mg.nn.linear_cross_entropy(x, layer, targets), mg.nn.cross_entropy(layer(x), targets))
    decoder = rnn.Decoder(mg.nn.Embedding(classes, 4), rnn.GRU(4, 4))
    decoder.output = Cooled(4, classes)
    assert_close(decoder.loss([[5, 6]]), mg.nn.cross_entropy(decoder([[1, 5, 6]]).logits, [[5, 6, 2]]))


def test_no_shortcut_skips_a_cells_or_a_stacks_own_code():
    class Residual(rnn.GRU):
        def forward(self, x, *args, **options):
            y, state = super().forward(x, *args, **options)
            return x + y, state

    cell, x = rnn.RNNCell(3, 3), normal(2, 4, 3)
    cell.forward = lambda x, h: rnn.RNNCell.forward(cell, 2 * x, h)
    assert_close(rnn.unroll(rnn.VariationalDropout(cell), x), rnn.unroll(cell, x))
    for use in (
        lambda: rnn.WithGates(cell),
        lambda: rnn.Stream(Residual(3, 3)),
        lambda: rnn.greedy(rnn.Decoder(mg.nn.Embedding(6, 3), Residual(3, 3)).decoding()),
    ):
        with pytest.raises(TypeError, match="has a forward of its own"):
            use()


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("3:cpu,cpuacct:/host/x\n2:memory:/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("", {}, 16),
    ],
)
def test_the_thread_count_follows_a_container_s_quota(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
