"""What every other layer shares: errors, limits, rounding, the time budget and results."""
