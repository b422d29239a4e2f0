"""Questions about a network's slopes, answered by branch and bound on its Jacobian: `monotone` and `lipschitz`."""
