"""AMD GPUs, through the HSA runtime, and through HIP for the user's streams."""
