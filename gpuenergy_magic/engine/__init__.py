"""Sampling and estimation. Nothing here knows of IPython, plots, arguments or Slurm."""
