"""Networks as graphs: their nodes, rewriting, and the error of executing them."""
