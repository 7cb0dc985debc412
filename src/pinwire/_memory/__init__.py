"""Describes arrays as plain memory, and allocates, copies and registers that memory."""
