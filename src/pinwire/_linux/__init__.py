"""What the kernel and the processor offer, in the shapes that the layers above need."""
