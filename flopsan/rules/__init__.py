"""The rules engine and the built-in rules, one file a rule."""
