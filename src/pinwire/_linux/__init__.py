"""Thin wrappers around Linux system calls, /proc and processor instructions."""
