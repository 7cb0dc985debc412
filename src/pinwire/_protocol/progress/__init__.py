"""The threads that make progress on channels, and how they wait for events."""
