"""Loops compiled by Numba. They import nothing else of ours, so the cache depends on this folder alone."""
