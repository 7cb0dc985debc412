"""One interface over plain addresses, and the back ends that implement it."""
