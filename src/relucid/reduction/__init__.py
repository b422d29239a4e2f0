"""From a network to a smaller one."""
