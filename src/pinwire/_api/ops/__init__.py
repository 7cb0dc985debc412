"""One send or receive, from its arguments to its result."""
