"""Networks, properties, and the problems that the two make together."""
