"""Runs a job and stores what happened."""
