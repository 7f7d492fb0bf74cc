"""Adding a job's energy to the mail that Slurm sends when it ends."""
