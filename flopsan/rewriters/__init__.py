"""The libcst codemods, one file a rewrite."""
