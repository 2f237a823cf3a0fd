"""Builds the structure graph and joins events to it."""
