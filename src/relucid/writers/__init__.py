"""Queries written out for other solvers."""
