"""Arrays as plain memory: where their bytes lie, and where received bytes can go."""
