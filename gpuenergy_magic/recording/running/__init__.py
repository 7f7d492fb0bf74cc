"""Figures while the work goes on: for `read()`, for a run log and for shared requests."""
