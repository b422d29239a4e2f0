"""Sweeps over reductions, their RNE, and choosing among them."""
