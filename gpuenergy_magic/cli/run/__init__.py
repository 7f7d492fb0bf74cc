"""`gpuenergy run`: measuring any program."""
