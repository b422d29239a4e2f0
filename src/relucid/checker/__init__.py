"""The certificate checker. It takes a graph's data and a formula from the readers, and nothing from the solver.

`claim` and `matrices` lay those out, `arithmetic` and `pieces` bound, `rules` says what each step of a proof means, and
`witness` replays. It knows three kinds of node: affine ones, piecewise-linear activations and pools.
"""
