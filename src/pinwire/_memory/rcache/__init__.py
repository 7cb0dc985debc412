"""The registration cache and its memory monitor."""
