"""Finds the model that a finding is about, for the rewrites that change a whole model."""
