"""Live measurement: a host, and windows on it with their labels, counts and results."""
