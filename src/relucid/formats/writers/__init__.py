"""Networks and queries, written out for runtimes and for other solvers."""
