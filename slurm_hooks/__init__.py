"""Per-job GPU energy accounting for Slurm."""
