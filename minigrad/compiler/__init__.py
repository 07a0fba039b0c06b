"""From a function to machine instructions. Every pass reads and writes the same graph (`graph`).

trace          a function             -> its graph
rows           the graph of a step    -> a `Loop` (`loop`) that serves any batch size
rewrite        a loop                 -> one with cheaper products
differentiate  a loop                 -> the loop that gives its gradients (`residuals`, `liveness`)
hoist          a loop                 -> what runs before, inside and after the recurrence
lower          those stages           -> instructions, and the memory that they use (`memory`)
executable     instructions, `schedule` -> kernel calls
"""
