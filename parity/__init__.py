"""Compares what two runs computed. Standard library only."""
