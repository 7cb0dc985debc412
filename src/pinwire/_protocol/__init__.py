"""Matching, flow control, eager and rendezvous transfers, written once for every transport."""
