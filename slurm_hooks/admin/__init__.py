"""Installing the hooks and checking a node."""
