"""The magics and the live plot."""
