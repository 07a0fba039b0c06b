"""The native code that walks a table of instructions: once for an eager op, or step by step for a loop."""

from minigrad.backends.cpu.compiling import helper
from minigrad.backends.cpu.encoding import (
    ADDRESSES,
    ARENA,
    BASE,
    DIMS,
    FAULT,
    FIELDS,
    HEADER,
    KERNEL,
    OFFSET,
    OPERAND_COUNT,
    PITCH,
    PLACE,
    ROWS_AXIS,
    SPLIT_AXIS,
    SPLIT_GRAIN,
    WORK_PER_THREAD,
)
from minigrad.backends.cpu.machine import WORD, call, flush_subnormals, restore_float_mode, stack_words, words
from minigrad.backends.cpu.threads import fork_join
from minigrad.instructions import LOOPS, Arena

# A table: the addresses of this module's functions, then groups. A group: this header, then its lines.
RUN_GROUP, RUN_PART, RUN_TASK, GROUP_COUNT, GROUPS = range(5)
STEPWISE, GROUP_WORDS, LINES = range(3)

# A job, one for each launch or task: this header, then the bases of the program's slots.
TABLE, BOARD, THREADS, REPORT, TASKS, JOB_WORDS, STARTS, STEPS, BACKWARD, SEQUENCES, BLOCK_ROWS, BASES = range(12)

# The progress of a job: its address, the rows to compute now, and each arena's size and current row.
JOB, ACTIVE, SIZES = range(3)
CURSORS = SIZES + len(Arena)
STEP, BLOCK, SEQUENCE = int(Arena.STEP), int(Arena.BLOCK), int(Arena.SEQUENCE)


def run_part(shared_address: int, part: int) -> None:
    """Run one thread's share of an instruction."""
    shared, own = words(shared_address), stack_words()
    line, frame, parts = words(shared[0]), words(shared[1]), shared[2]
    axis, grain = line[SPLIT_AXIS], line[SPLIT_GRAIN]
    grains = (frame[axis] + grain - 1) // grain
    begin = grains * part // parts * grain
    for i in range(ADDRESSES):
        words(own)[i] = frame[i]
    words(own)[axis] = min(grains * (part + 1) // parts * grain, frame[axis]) - begin
    for i in range(line[OPERAND_COUNT]):
        words(own)[ADDRESSES + i] = frame[ADDRESSES + i] + begin * line[HEADER + i * FIELDS + axis]
    call(line[KERNEL], shared[0], own)


def run_group(group: int, progress_address: int) -> None:
    """Bind each line of a group to memory and call its kernel."""
    progress, frame_address, shared = words(progress_address), stack_words(), stack_words()
    job, frame = words(progress[JOB]), words(frame_address)
    frame[FAULT] = job[REPORT]
    address, end = group + LINES * WORD, group + words(group)[GROUP_WORDS] * WORD
    while address < end:
        line, work = words(address), 1
        for axis in range(LOOPS):
            frame[axis] = line[DIMS + axis] * (progress[ACTIVE] if axis == line[ROWS_AXIS] else 1)
            work *= frame[axis]
        following = address + HEADER * WORD
        for i in range(line[OPERAND_COUNT]):
            operand = words(following)
            arena = operand[ARENA]
            moving = operand[PLACE] * progress[SIZES + arena] + operand[PITCH] * progress[CURSORS + arena]
            frame[ADDRESSES + i] = job[BASES + operand[BASE]] + operand[OFFSET] + moving
            following += FIELDS * WORD
        if job[THREADS] > 1 and work >= 2 * line[WORK_PER_THREAD]:
            grains = (frame[line[SPLIT_AXIS]] + line[SPLIT_GRAIN] - 1) // line[SPLIT_GRAIN]
            parts = min(job[THREADS], min(grains, work // line[WORK_PER_THREAD]))
            words(shared)[0], words(shared)[1], words(shared)[2] = address, frame_address, parts
            fork_join(job[BOARD], words(job[TABLE])[RUN_PART], shared, parts)
        else:
            call(line[KERNEL], address, frame_address)
        address = following


@helper
def _next(group: int) -> int:
    return group + words(group)[GROUP_WORDS] * WORD


def run_task(jobs: int, task: int) -> None:
    """Run a loop over one task's sequences: the first group, then the middle ones for each block of steps,
    then the last. `starts[s]` is the number of the task's tokens that come before step `s`."""
    address = jobs + task * words(jobs)[JOB_WORDS] * WORD
    job, state = words(address), stack_words()
    table, progress, starts, steps = words(job[TABLE]), words(state), words(job[STARTS]), job[STEPS]
    progress[JOB], progress[ACTIVE] = address, job[SEQUENCES]
    progress[SIZES], progress[CURSORS] = 0, 0
    progress[SIZES + STEP], progress[CURSORS + STEP] = job[SEQUENCES], 0
    progress[SIZES + BLOCK], progress[SIZES + SEQUENCE] = job[BLOCK_ROWS], starts[steps] - starts[0]
    first = job[TABLE] + GROUPS * WORD
    call(table[RUN_GROUP], first, state)
    done = 0
    while done < steps:
        low = steps - done - 1 if job[BACKWARD] else done
        high = low + 1
        while job[BACKWARD] and low > 0 and starts[high] - starts[low - 1] <= job[BLOCK_ROWS]:
            low -= 1
        while not job[BACKWARD] and high < steps and starts[high + 1] - starts[low] <= job[BLOCK_ROWS]:
            high += 1
        done += high - low
        group = first
        for _ in range(table[GROUP_COUNT] - 2):
            group = _next(group)
            span = 1 if words(group)[STEPWISE] else high - low
            for i in range(0, high - low, span):
                step = high - span - i if job[BACKWARD] else low + i
                progress[ACTIVE] = starts[step + span] - starts[step]
                progress[CURSORS + BLOCK] = starts[step] - starts[low]
                progress[CURSORS + SEQUENCE] = starts[step] - starts[0]
                call(table[RUN_GROUP], group, state)
    last = first
    for _ in range(table[GROUP_COUNT] - 1):
        last = _next(last)
    progress[ACTIVE] = job[SEQUENCES]
    call(table[RUN_GROUP], last, state)


def launch(jobs: int, unused: int) -> None:
    """The entry from Python. A job with no tasks is an eager op."""
    mode = flush_subnormals()
    job, state = words(jobs), stack_words()
    table = words(job[TABLE])
    if job[TASKS]:
        fork_join(job[BOARD], table[RUN_TASK], jobs, job[TASKS])
    else:
        words(state)[JOB], words(state)[SIZES], words(state)[CURSORS] = jobs, 0, 0
        call(table[RUN_GROUP], job[TABLE] + GROUPS * WORD, state)
    restore_float_mode(mode)
