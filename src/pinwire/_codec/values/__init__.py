"""Values that are neither arrays nor plain containers."""
