"""Who does a channel's work, and how they wait for more."""
