"""Data-parallel training on MPI. Without a launcher such as `mpiexec`, there is one rank and nothing is sent.

Every exchange begins with `gather`, and a rank that exits takes part in a last one. So the others learn that it has
gone, and end too instead of waiting for it.
"""

import atexit
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from minigrad.backends.cpu.cores import allowed_cores, usable_cores
from minigrad.backends.cpu.threads import get_num_threads, set_num_threads
from minigrad.core.mode import Setting, mode, no_grad
from minigrad.core.tensor import Tensor
from minigrad.nn.module import Parameter
from minigrad.ops.creation import zeros_like
from minigrad.ops.shapes import concat, split

__all__ = ["all_reduce_gradients", "alone", "broadcast", "broadcast_parameters", "gather", "leave", "rank", "size"]

SIZE_VARIABLES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"
RANK_VARIABLES = "PMIX_RANK", "PMI_ID"  # of launchers that may not tell the job's size, such as `mpiexec -pmi-port`
PART_BYTES = 1 << 30  # before MPI 4, a message's length is a 32-bit integer


class _Gone(NamedTuple):
    """What a rank sends when it leaves."""

    error: str | None


class _Job:
    world: Any = None
    has_looked = has_ended = False


def _launched() -> int:
    """How many ranks were started, at least."""
    sizes = [int(os.environ.get(name) or 1) for name in SIZE_VARIABLES]
    return max(sizes + [int(os.environ.get(name) or 0) + 1 for name in RANK_VARIABLES])


def _may_have_peers() -> bool:
    return _launched() > 1 or any(name in os.environ for name in RANK_VARIABLES)


@atexit.register
def _end_the_job_after_an_early_failure() -> None:
    """The others would wait forever for this rank to join. A launcher ends them only if it dies by a signal."""
    if not _Job.has_looked and _may_have_peers() and hasattr(sys, "last_value") and not sys.flags.inspect:
        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)


def _world() -> Any:
    """The job's communicator, or None for a lone process."""
    if mode.is_alone:
        return None
    if not _Job.has_looked:
        _Job.world = _join(_launched()) if _may_have_peers() else None
        _Job.has_looked = True
    return _Job.world


def _join(launched: int) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise OSError(f"this process was started as an MPI rank, which needs the extra mpi: {error}") from None
    if MPI.COMM_WORLD.size < launched:
        raise OSError(
            f"{launched} ranks were started, but mpi4py sees {MPI.COMM_WORLD.size}: use its own MPI's launcher"
        )
    for name in *SIZE_VARIABLES, *RANK_VARIABLES:  # a rank's child processes are not ranks
        os.environ.pop(name, None)
    world, report = MPI.COMM_WORLD.Dup(), sys.excepthook
    _share_cores(world.Split_type(MPI.COMM_TYPE_SHARED).allgather(allowed_cores()), prints=world.rank == 0)
    if world.size == 1:
        return None

    def report_and_abort(*error: Any) -> None:
        report(*error)
        sys.stderr.flush()
        world.Abort(1)

    def become_alone() -> None:
        _Job.world, sys.excepthook = None, report

    sys.excepthook = report_and_abort
    atexit.register(lambda: None if MPI.Is_finalized() else leave())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=become_alone)
    return world


def _share_cores(neighbours: list[set[int]], prints: bool) -> None:
    """`neighbours` has the allowed cores of each rank on this host."""
    sharers = sum(bool(allowed_cores() & own) for own in neighbours)
    set_num_threads(max(1, min(get_num_threads(), usable_cores() // sharers)))
    used, offered = len(set().union(*neighbours)), len(allowed_cores(os.getppid()))
    if prints and used < offered:
        print(
            f"note: the launcher bound this host's ranks to {used} of its {offered} cores, which limits their threads. "
            "To use all, give mpiexec --bind-to none",
            file=sys.stderr,
        )


def alone() -> Any:
    """A context in which this thread acts as the only rank, for instance to train a model of its own."""
    return Setting(is_alone=True)


def rank() -> int:
    """This process's number, from 0."""
    return 0 if (world := _world()) is None else world.rank


def size() -> int:
    """The number of ranks."""
    return 1 if (world := _world()) is None else world.size


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, in order, on every rank. If a rank has left, this one exits with status 1."""
    if (world := _world()) is None:
        return [value]
    if not _Job.has_ended:
        values = world.allgather(value)
        if not any(isinstance(own, _Gone) for own in values):
            return values
    _Job.has_ended = True
    raise SystemExit(1)


def leave(error: str | None = None) -> None:
    """End this rank's part in the job, as exiting does. The first rank that has an `error` prints it."""
    if _Job.world is not None and not _Job.has_ended:
        _Job.has_ended, values = True, _Job.world.allgather(_Gone(error))
        gone = {i: own.error for i, own in enumerate(values) if isinstance(own, _Gone)}
        if error is None and len(gone) < len(values):
            error = f"error: rank {_Job.world.rank} ended while others were still training"
        if _Job.world.rank != min(gone, key=lambda i: gone[i] is None):
            return
    if error is not None:
        print(error, file=sys.stderr, flush=True)


def broadcast(value: Any) -> Any:
    """Rank 0's `value`, on every rank."""
    if (world := _world()) is None:
        return value
    pickled = b"" if world.rank else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    with _exchange([], len(pickled)) as sizes:
        message = np.empty(sizes[0], np.uint8) if world.rank else np.frombuffer(pickled, np.uint8)
        _in_parts(world.Bcast, message)
    return pickle.loads(message.data)


def _in_parts(collective: Callable[[np.ndarray], None], flat: np.ndarray) -> None:
    length = PART_BYTES // flat.itemsize
    for start in range(0, len(flat), length):
        collective(flat[start : start + length])


@contextmanager
def _exchange(parameters: list[Parameter], note: Any) -> Iterator[list[Any]]:
    """Yields every rank's `note`. Inside, the others are bound to wait for this rank, so a failure must abort them."""
    try:
        shapes, notes = zip(*gather(([(p.shape, p.dtype.str) for p in parameters], note)))
        if all(own == shapes[0] for own in shapes):
            yield list(notes)
            return
    except (Exception, KeyboardInterrupt):
        sys.excepthook(*sys.exc_info())
        _world().Abort(1)
    raise ValueError("the ranks' parameters differ in number, shape or dtype")


def _exchanged(tensors: list[Tensor], scale: float, collective: Callable[[np.ndarray], None]) -> list[Tensor]:
    """The tensors times `scale`, after `collective` has changed them in place in one flat buffer."""
    if not tensors:
        return []
    dtype = np.result_type(*{x.dtype for x in tensors})
    with no_grad():
        flat = concat([x.to("cpu").astype(dtype).reshape(x.size) for x in tensors])
        flat = flat if scale == 1 else flat * scale
        _in_parts(collective, flat.storage.buffer.view(flat.storage))
        parts = split(flat, list(accumulate(x.size for x in tensors[:-1])))
        return [part.reshape(x.shape).astype(x.dtype).to(x.device) for part, x in zip(parts, tensors)]


def broadcast_parameters(parameters: Iterable[Parameter]) -> None:
    """Give every rank the values that rank 0's parameters have."""
    if (world := _world()) is None:
        return
    parameters = list(parameters)
    with _exchange(parameters, None):
        for dtype in dict.fromkeys(p.dtype for p in parameters):
            alike = [p for p in parameters if p.dtype == dtype]
            for p, values in zip(alike, _exchanged([p.detach() for p in alike], 1, world.Bcast)):
                p.assign(values)


def all_reduce_gradients(parameters: Iterable[Parameter], count: float = 1, *, is_sum: bool = False) -> float:
    """Make each `grad` the mean over all ranks' tokens, and return their number.

    This rank's gradients are those of a mean over `count` tokens, or with `is_sum`, of their sum. A `grad` stays None
    only if it is None on every rank.
    """
    parameters, world, weight = list(parameters), _world(), 1.0 if is_sum else float(count)
    if world is None:
        for p in parameters if is_sum and count else ():
            p.grad = None if p.grad is None else p.grad / count
        return count
    from mpi4py import MPI

    with _exchange(parameters, (float(count), [p.grad is not None for p in parameters])) as notes:
        counts, present = zip(*notes)
        used = [p for p, *flags in zip(parameters, *present) if any(flags)]
        own = [p.grad if weight and p.grad is not None else zeros_like(p) for p in used]
        for p, g in zip(used, _exchanged(own, weight / (sum(counts) or 1), partial(world.Allreduce, MPI.IN_PLACE))):
            p.grad = g
    return sum(counts)
