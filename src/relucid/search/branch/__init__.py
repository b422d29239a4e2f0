"""The `branch` engine, which splits the phases of activations and pools.

`engine` drives the search. `frontier` splits batches of subproblems, which `bounding/dual.py` bounds. `lp_tree` takes
what those cannot settle, and `exact` decides its leaves in rationals. `tighter_bounds` prepares a restart.
A *margin* is defined in `spec/problem.py`, and the *level* that its bound must pass in `search/context.py`.
"""
