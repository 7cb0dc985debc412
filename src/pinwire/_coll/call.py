"""Gives plain Python the enums that `call.pxd` declares."""
