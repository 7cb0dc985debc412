"""The domains and regions of `pinwire.memory`."""
