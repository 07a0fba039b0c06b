"""Derivatives of functions, on top of the tape: `grad` and its like, forward mode, hand-written rules, and checks."""
