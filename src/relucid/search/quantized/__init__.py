"""Searches over the codes of a quantized input."""
