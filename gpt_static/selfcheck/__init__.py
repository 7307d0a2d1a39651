"""Proof, on a user's own devices, that each layout gives the right answer."""
