"""`scan`: runs any recurrent step as a step program.

scan      the public call, which checks its arguments and picks the way to run
plain     the ordinary Python loop, whose results all else must reproduce
tracing   from a step to a loop for the compiler
purity    makes sure that one trace can stand for every call of the step, with a `snapshot` of what it can reach
op        a compiled loop as an op on the tape
stepper   one step at a time
"""
