"""Changing power limits so that the earlier ones always come back."""
