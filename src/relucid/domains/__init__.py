"""The abstract domains: ways to push a set of inputs through a graph. All are sound, rounding included."""
