"""Measuring how a card's power sensor responds, by running bursts whose times are known."""
