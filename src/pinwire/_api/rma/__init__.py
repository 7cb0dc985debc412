"""Windows: remote memory access."""
