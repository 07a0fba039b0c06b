"""The op table. Eager tensors and `scan` both work from these shape rules, instructions and gradient rules."""
