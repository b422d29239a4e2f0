"""What is asked of a network: formulas, regions, balls, and the problems that they make with it."""
