"""The certificate checker. It takes a graph's data and a formula from the readers, and nothing from the solver.

`claim` lays those out, `arithmetic` bounds, `rules` says what each step of a proof means, and `witness` replays.
"""
