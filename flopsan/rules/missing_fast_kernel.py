"""A fallback runs where a fast kernel exists: SDPA's math path, or a library's plain-PyTorch stand-in."""

from __future__ import annotations

import json
from collections.abc import Iterator

import numpy as np

from flopsan.analyzer.flops import flat_shapes
from flopsan.analyzer.groups import positions
from flopsan.analyzer.profile import Profile
from flopsan.rules.rule import Claim, Rule, events_by_statement, how_often
from flopsan.runtime.table import Ids

MATH = "aten::_scaled_dot_product_attention_math"
# By the name of an op, a kernel or a Python function: what is missing.
FALLBACKS = {
    r"^aten::(_slow_conv2d_forward|slow_conv_(dilated|transpose)\dd)$": (
        "A convolution runs without cuDNN: see that torch.backends.cudnn.enabled is on, and that it loads."
    ),
    r"^naive_conv_": "MIOpen runs its naive convolution: try channels_last, or cudnn.benchmark to tune it.",
    r"modeling_\w*(mamba|jamba|zamba|bamba|falcon_h1|granitemoehybrid|nemotron_h)\w*\.py\(\d+\): "
    r"(slow|torch)_forward$|: selective_scan_ref$": (
        "The state-space layer runs in plain PyTorch: install mamba-ssm and causal-conv1d."
    ),
    r": (causal_conv1d_ref|torch_causal_conv1d_update)$": (
        "The convolution runs in plain PyTorch: install causal-conv1d."
    ),
    r": torch_(chunk|recurrent)_gated_delta_rule$": (
        "Linear attention runs in plain PyTorch: install flash-linear-attention."
    ),
}


def find(profile: Profile) -> Iterator[Claim]:
    events = profile.events
    for _, own in events_by_statement(profile, profile.where(events.name == MATH)):
        count = profile.count(own)
        yield _claim(
            profile,
            own,
            profile.slices_of(own, backward=True),
            f"scaled_dot_product_attention takes its math path {how_often(profile, count)}, and stores the "
            f"whole matrix of scores. {_why(events.shapes[own[0]], events.dtypes[own[0]])}",
        )
    for pattern, message in FALLBACKS.items():
        for _, own in events_by_statement(profile, profile.where(events.name.matches(pattern))):
            yield _claim(profile, own, profile.slices_of(_ops_during(profile, own), backward=True), message)


def _claim(profile: Profile, own: Ids, slices: Ids, message: str) -> Claim:
    """A fast kernel must still do the products."""
    stack = profile.events.stack[own[0]]
    products = profile.events.category.pick(profile.slices.event[slices]) == "matmul"
    return Claim(slices[~products], profile.place(stack), message, profile.callers(stack), profile.count(own))


def _ops_during(profile: Profile, ids: Ids) -> Ids:
    """In place of each Python call, the ops that its thread ran meanwhile."""
    events, ops = profile.events, profile.ops
    if events.kind[ids[0]] != "function":
        return ids
    call = ids[np.maximum(np.searchsorted(ids, ops) - 1, 0)]
    return ops[
        positions(
            (ops > call)
            & (events.start_ns[ops] < events.end_ns(call))
            & (events.thread[ops] == events.thread[call])
        )
    ]


def _why(shapes: str, dtypes: str) -> str:
    """The conditions are those of torch's sdp_utils."""
    tensors = flat_shapes(shapes)[:3]
    dtype = next(iter(json.loads(dtypes)), "") if dtypes.startswith('["') else ""
    if dtype == "double":
        return "No fused kernel takes float64."
    if len(tensors) == 3 and all(tensors):
        query, key, value = tensors
        if {len(each) for each in tensors} != {4}:
            return f"The fused kernels take four axes, and the query is {query}."
        if any(each[-1] % (4 if dtype == "float" else 8) for each in (query, value)):
            return f"A head of {query[-1]} is not a multiple of {4 if dtype == 'float' else 8}: pad it."
        if query[1] != key[1]:
            return "Grouped queries need flash or cuDNN: use 16 bits and no mask, or repeat the keys."
    return "Run it under sdpa_kernel with only the fused back ends, and torch will name what rules them out."


RULE = Rule("missing-fast-kernel", "fallback kernels", find, needs_gpu=True)
