"""Groups: how they form, what users call, and what happens when a rank fails."""
