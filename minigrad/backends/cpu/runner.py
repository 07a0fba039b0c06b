"""The native code that runs a table: once for an eager op, or step by step for a loop."""

from minigrad.backends.cpu.compiling import helper
from minigrad.backends.cpu.machine import call, flush_subnormals, restore_float_mode, stack_words, words
from minigrad.backends.cpu.threads import fork_join
from minigrad.backends.encoding import (
    BOARD,
    FIELDS,
    GROUP_WORDS,
    GROUPS,
    HEADER,
    JOB_WORDS,
    KERNEL,
    LINES,
    OPERAND_COUNT,
    REPORT,
    TABLE,
    TASKS,
    THREADS,
    WORD,
)
from minigrad.backends.instructions import LOOPS
from minigrad.backends.walking import Position, binders, walker

# This backend's own words in a table, which are functions, and in a line.
RUN_GROUP, RUN_PART, RUN_TASK = range(3)
SPLIT_AXIS, SPLIT_GRAIN, WORK_PER_THREAD = range(KERNEL + 1, KERNEL + 4)

# A kernel is called with its line and a frame: the loops' lengths, the job's report, a hint, and operand addresses.
FAULT, IS_ODD_STEP, ADDRESSES = range(LOOPS, LOOPS + 3)

length, locate = binders(helper, words)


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


def run_group(group: int, arguments: int) -> None:
    """Bind each line of a group to memory and call its kernel."""
    given, frame_address, shared = words(arguments), stack_words(), stack_words()
    job, at, frame = words(given[0]), (given[1], given[2], given[3]), words(frame_address)
    frame[FAULT], frame[IS_ODD_STEP] = job[REPORT], at[2] // max(at[0], 1) & 1
    address, end = group + LINES * WORD, group + words(group)[GROUP_WORDS] * WORD
    while address < end:
        line, work = words(address), 1
        for axis in range(LOOPS):
            frame[axis] = length(address, axis, at)
            work *= frame[axis]
        for i in range(line[OPERAND_COUNT]):
            frame[ADDRESSES + i] = locate(address, i, given[0], at)
        if job[THREADS] > 1 and work >= 2 * line[WORK_PER_THREAD]:
            grains = (frame[line[SPLIT_AXIS]] + line[SPLIT_GRAIN] - 1) // line[SPLIT_GRAIN]
            parts = min(job[THREADS], min(grains, work // line[WORK_PER_THREAD]))
            words(shared)[0], words(shared)[1], words(shared)[2] = address, frame_address, parts
            fork_join(job[BOARD], words(job[TABLE])[RUN_PART], shared, parts)
        else:
            call(line[KERNEL], address, frame_address)
        address += (HEADER + line[OPERAND_COUNT] * FIELDS) * WORD


@helper
def _call_group(group: int, job: int, at: Position, arguments: int) -> None:
    given = words(arguments)
    given[0], given[1], given[2], given[3] = job, at[0], at[1], at[2]
    call(words(words(job)[TABLE])[RUN_GROUP], group, arguments)


_walk = walker(helper, words, _call_group)


def run_task(jobs: int, task: int) -> None:
    _walk(jobs + task * words(jobs)[JOB_WORDS] * WORD, stack_words())


def launch(jobs: int, unused: int) -> None:
    """The entry from Python. A job with no tasks is an eager op."""
    mode, job = flush_subnormals(), words(jobs)
    if job[TASKS]:
        fork_join(job[BOARD], words(job[TABLE])[RUN_TASK], jobs, job[TASKS])
    else:
        _call_group(job[TABLE] + GROUPS * WORD, jobs, (0, 0, 0), stack_words())
    restore_float_mode(mode)
