"""The certificate checker. It takes a graph's data and a formula from the readers, and nothing from the solver.

`claim` lays those out, `rules` says what each step of a proof means, and `witness` replays. `arithmetic` bounds sums
of elements, with a rule for each kind of node: `node_rule` is their contract, and `node_rules` their table.
"""
