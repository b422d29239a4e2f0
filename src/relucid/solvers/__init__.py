"""Linear programming: HiGHS behind a bound that we check ourselves, and an exact simplex."""
