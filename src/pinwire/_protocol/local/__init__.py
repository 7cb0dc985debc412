"""What only a local link carries ahead of a message: shared arrays and descriptors."""
