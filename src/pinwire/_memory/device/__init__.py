"""Arrays on any device, copies between devices, and `Tensor`."""
