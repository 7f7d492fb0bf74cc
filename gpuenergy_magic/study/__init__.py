"""From a number to a decision: repeats, comparisons and sweeps."""
