"""Sound bounds on every node of a graph."""
