"""Networks as functions of expressions: what a user writes in Python, and the one network that it becomes."""
