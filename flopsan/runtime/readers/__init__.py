"""Readers of recorded traces: each turns one format into the tables of flopsan.runtime.schema."""
