"""An object to the bytes of an item, and back."""
