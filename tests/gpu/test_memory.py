"""Who owns a block of memory, and when it is released."""

import gc
import weakref

import pytest

import minigrad as mg
from minigrad.backends import backend


def test_a_tensor_that_dies_in_a_cycle_is_pooled_and_not_freed(gpu):
    """numba-cuda frees memory from a weak reference's callback, which runs as soon as the owner is found dead."""
    x = mg.tensor([1.0] * 777, device="cuda")
    address, owner = x.storage.address, weakref.ref(x.storage.buffer.memory)
    cycle = [x]
    cycle.append(cycle)
    gc.collect()
    del x, cycle
    gc.collect()
    assert owner() is not None
    assert mg.tensor([2.0] * 777, device="cuda").storage.address == address


def test_a_full_gpu_gets_its_idle_memory_back_before_the_second_try(gpu, monkeypatch):
    cuda = backend("cuda")
    idle, tries = weakref.ref(cuda.Buffer(1000).memory), []

    def full(size):
        tries.append(idle() is None)
        raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(cuda.device, "allocate", full)
    with pytest.raises(MemoryError):
        cuda.Buffer(2**26)
    assert tries == [False, True]


@pytest.mark.parametrize(("nbytes", "count", "kept"), [(100, 300, 256), (128 << 20, 3, 2), (300 << 20, 1, 0)])
def test_idle_cpu_memory_is_bounded_as_soon_as_buffers_die(nbytes, count, kept):
    buffers = [backend("cpu").Buffer(nbytes) for _ in range(count)]
    owners = [weakref.ref(buffer.memory) for buffer in buffers]
    del buffers
    assert sum(owner() is not None for owner in owners) == kept
