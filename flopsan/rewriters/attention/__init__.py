"""Attention written by hand: reading it from source, and writing it as one call."""
