"""Ways to carry frames to one peer. A transport reports events and never calls upward."""
