"""Connection set-up: addresses, the handshake and the choice of transport. It gives a Link."""
