"""One file for each rewrite. Its docstring states its preconditions."""
