"""Each library behind the few calls that the groups use, in its own fastest idiom."""
