"""How instructions lie in an int64 table, as word indices. A kernel is called with a line and a frame."""

from minigrad.instructions import LOOPS

# A line never changes: this header, then the fields of each operand.
KERNEL, OPERAND_COUNT, ROWS_AXIS, SPLIT_AXIS, SPLIT_GRAIN, WORK_PER_THREAD, PARAMS = range(7)
DIMS = PARAMS + 2
HEADER = DIMS + LOOPS

# An operand: its strides in bytes, then the terms of its address (see `Slot`).
BASE, OFFSET, ARENA, PLACE, PITCH, FIELDS = range(LOOPS, LOOPS + 6)

# A frame holds what is known only at run time: the loops' lengths, where to report an index that is out of
# range, and each operand's address.
FAULT, ADDRESSES = LOOPS, LOOPS + 1
