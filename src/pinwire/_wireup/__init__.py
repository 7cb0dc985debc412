"""Connection set-up: addresses, the handshake and the choice of transport. The result is a Link."""
