"""The rings and the caches under ThreadSanitizer."""
