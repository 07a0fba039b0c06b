"""A pytest plugin that gives every CPU buffer its exact size between guards: `pytest -p tests.guard_pages`.

One end of each buffer touches a page that faults on any read or write. The bytes past its other end are checked when it
is freed. Its own bytes start as NaN.
"""

import ctypes
import mmap
import os
import random
from functools import partial

import numpy as np

from minigrad.backends.cpu.memory import Buffer

PAGE, POISON = mmap.PAGESIZE, 0xFF
_protect, _sides = ctypes.CDLL(None).mprotect, random.Random(0)


def _allocate(buffer, nbytes):
    buffer.packs = None
    room = -(-nbytes // PAGE) * PAGE
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE, mmap.MAP_PRIVATE), np.uint8)
    inside, start = pages[PAGE : PAGE + room], _sides.choice([0, room - nbytes])
    inside[:] = POISON
    for guard in 0, PAGE + room:
        assert _protect(ctypes.c_void_p(pages.ctypes.data + guard), PAGE, 0) == 0
    buffer.memory, buffer.address = inside[start : start + nbytes], pages.ctypes.data + PAGE + start
    buffer.__del__ = partial(_check, inside[:start] if start else inside[nbytes:])


def _check(margin, abort=os.abort):
    if bytes(margin).strip(b"\xff"):
        abort()


Buffer.__init__ = _allocate
