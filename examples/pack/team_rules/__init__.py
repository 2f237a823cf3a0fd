"""A rule on source with its rewrite, a rule on events, and a rule on the FX graph."""

from . import hot_upload, manual_silu, slow_sort

RULES = [hot_upload.RULE, slow_sort.RULE, manual_silu.RULE]
REWRITES = [hot_upload.REWRITE]
