"""The objects that users hold: connections, listeners, requests and handlers."""
