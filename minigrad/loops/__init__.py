"""Runs any recurrent step as a step program.

    trace      step function       -> the ops of one step (rows.py keeps track of the batch axis)
    derive     those ops           -> a forward loop and a backward loop, as graphs (products.py rewrites some)
    hoist      a loop              -> which ops run before, inside and after the recurrence
    program    ops in three stages -> instructions and the memory that they use (placement.py)
    execute    program + schedule  -> kernel calls (plan.py keeps the programs, binding.py gives them memory)

`plain` is the ordinary Python loop, whose results all of this must reproduce.
"""
