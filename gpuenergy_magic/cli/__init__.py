"""The `gpuenergy` command."""
