"""The built-in rules, in order of precedence: those that name a cause before those that name a symptom."""

from flopsan.rules import (
    cat_in_loop,
    checkpoint_stall,
    collector_in_loop,
    debug_mode,
    host_device_copy,
    host_overhead,
    input_bound,
    manual_attention,
    per_parameter_loop,
    plan_rebuild,
    recomputed_constant,
    unfused_optimizer,
)

RULES = (
    debug_mode.RULE,
    collector_in_loop.RULE,
    checkpoint_stall.RULE,
    plan_rebuild.RULE,
    host_device_copy.RULE,
    input_bound.RULE,
    cat_in_loop.RULE,
    recomputed_constant.RULE,
    manual_attention.RULE,
    per_parameter_loop.RULE,
    unfused_optimizer.RULE,
    host_overhead.RULE,
)
