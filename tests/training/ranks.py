"""What each rank runs in `test_distributed.py`."""

import os
import pickle
import signal
import sys

import numpy as np

import minigrad as mg
import rnn
from minigrad import distributed

PART_BYTES = 1001


def train(dropout=0.0, stop_after=None, **options):
    """Batches of 5, 5, 5 and 1 rows with unequal lengths: one rank has more rows, or the other has none."""
    rng, calls = np.random.default_rng(0), []
    examples = [tuple(rng.integers(4, 9, rng.integers(1, 7)).tolist() for _ in range(2)) for _ in range(16)]
    mg.seed(distributed.rank())
    model = rnn.Seq2Seq(
        rnn.Encoder(mg.nn.Embedding(9, 4), rnn.LSTM(4, 3, bidirectional=True), dropout=dropout),
        rnn.Decoder(mg.nn.Embedding(9, 4), rnn.LSTM(4, 6), rnn.DotAttention()),
    )
    model.unused = mg.nn.Parameter([1.0])

    def validation():
        calls.append(0)
        if len(calls) == stop_after:
            raise InterruptedError
        return 0

    batches, optimizer = rnn.Batches(examples, 5), mg.optim.SGD(model.parameters(), 0.5, weight_decay=0.01)
    options = {"epochs": 3, "validation": validation if stop_after else batches, "progress": False, **options}
    history = rnn.fit(model, batches, optimizer=optimizer, **options)
    return model.state_dict() | {"history": np.array([epoch[:3] for epoch in history])}


class SmallMessages:
    """A communicator that refuses a buffer above the part size, as MPI 3 does above 2 GiB."""

    def __init__(self, world):
        self.world, self.rank, self.size, self.Abort = world, world.rank, world.size, world.Abort

    def allgather(self, value):
        assert len(pickle.dumps(value)) < 2 * PART_BYTES
        return self.world.allgather(value)

    def Bcast(self, values):
        assert values.nbytes <= PART_BYTES
        self.world.Bcast(values)

    def Allreduce(self, in_place, values):
        assert values.nbytes <= PART_BYTES
        self.world.Allreduce(in_place, values)


def compare():
    distributed.PART_BYTES, distributed._Job.world = PART_BYTES, SmallMessages(distributed._world())
    results = {"plain": train(), "accumulated": train(accumulate=3), "noisy": train(0.3, stop_after=9)}
    try:
        train(0.3, stop_after=2, resume="state")
    except InterruptedError:
        results["resumed"] = train(0.3, stop_after=9, resume="state")
    p = mg.nn.Parameter([0.0])
    p.grad = mg.tensor([[1.0], [5.0]][distributed.rank()])
    count = distributed.all_reduce_gradients([p], [3, 1][distributed.rank()])
    with distributed.alone():
        results["facts"] = {"mean": p.grad, "count": count, "threads": mg.get_num_threads(), "size": distributed.size()}
    for name, arrays in results.items():
        mg.save(arrays, f"{name}-{distributed.rank()}")


def fail(how):
    if how == "early" and os.environ["PMI_RANK"] == "1":
        raise RuntimeError("before joining")
    if distributed.rank() == 1:
        if how == "raise":
            raise RuntimeError("only here")
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exit":
            sys.exit(0)
    train(epochs=3 + distributed.rank())


if __name__ == "__main__":
    fail(sys.argv[1]) if sys.argv[1:] else compare()
