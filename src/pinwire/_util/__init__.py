"""Small tools that know nothing of connections."""
