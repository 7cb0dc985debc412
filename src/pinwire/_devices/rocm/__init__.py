"""AMD GPUs, through the HSA runtime, and through HIP for the streams of the user."""
