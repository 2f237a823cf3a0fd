"""Pass `fused=True` to torch.optim's Adam, AdamW, SGD and Adagrad.

One kernel then updates all the parameters, where the default runs several small ones. The
preconditions come from torch's own checks and from what its fused kernels were seen to do.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import libcst as cst

from flopsan.rewriters.edits import Edit, Refusal
from flopsan.rewriters.engine import Rewrite
from flopsan.rewriters.options import Holder, Options, entries, options_of, with_argument, with_options
from flopsan.rewriters.source import Source
from flopsan.rewriters.syntax import Unsafe, argument, dotted, last_name, number, string, walk

_OPTIMIZER = re.compile(r"torch\.optim\.(?:(?:adam|adamw|sgd|adagrad)\.)?(Adam|AdamW|SGD|Adagrad)")
_SWITCHES = ("fused", "foreach", "differentiable")
_COMPLEX_TYPES = ("cfloat", "cdouble", "chalf", "complex32", "complex64", "complex128")
_HALF_NAME = re.compile(r"b?float16|(bf|fp)?16-true")
_OTHER_DEVICES = re.compile(r"torch_xla|torch_directml|intel_extension_for_pytorch|apex\.amp|deepspeed")
# In torch 2.4 Adagrad takes `foreach` in seventh place, the earliest of the four.
_MOST_POSITIONAL_ARGUMENTS = 6


@dataclass(frozen=True)
class _Site:
    source: Source
    call: cst.Call
    kinds: frozenset[str]
    options: Options


def find(source: Source, measured: Collection[int]) -> Iterator[Edit | Refusal]:
    sites = [
        _Site(source, call, kinds, options_of(source, call))
        for call in source.all(cst.Call)
        if call.args and (kinds := _kinds(source, call.func))
    ]
    for site in sites:
        line, end_line = source.line(site.call), source.end_line(site.call)
        name = " or ".join(sorted(site.kinds))
        if any(dotted(value) not in ("False", "None") for value in site.options.values("fused")):
            yield Refusal(line, end_line, f"The code already chooses whether {name} is fused.", quiet=True)
            continue
        try:
            _check_switches(site, sites)
            _check_parameters(site)
            if not any(line <= at <= end_line for at in measured):
                _check_what_a_run_would_show(site)
            nodes = _fuse(site)
        except Unsafe as objection:
            yield Refusal(line, end_line, str(objection))
        else:
            reason = f"Fused {name} updates all parameters in one kernel instead of several small ones."
            first = source.line(source.statement(site.call))
            yield Edit(line, end_line, reason, nodes=nodes, other_lines=(first,))


def _kinds(source: Source, node: cst.BaseExpression, depth: int = 0) -> frozenset[str]:
    """The optimizers that an expression can stand for; none unless all of them can be fused."""
    if match := _OPTIMIZER.fullmatch(source.qualified(node)):
        return frozenset([match[1]])
    choices = [node.body, node.orelse] if isinstance(node, cst.IfExp) else source.values(node)
    kinds = [_kinds(source, choice, depth + 1) for choice in choices or () if depth < 3]
    return frozenset().union(*kinds) if all(kinds) else frozenset()


def _check_switches(site: _Site, sites: list[_Site]) -> None:
    source = site.source
    positional = [arg for arg in site.call.args if not arg.keyword and arg.star != "**"]
    if len(positional) > _MOST_POSITIONAL_ARGUMENTS or any(arg.star for arg in positional):
        raise Unsafe("Its positional arguments may already set `foreach` or `fused`.")
    if any(dotted(value) != "False" for value in site.options.values("differentiable")):
        raise Unsafe("A fused optimizer cannot be differentiable.")
    if any(dotted(value) not in ("True", "False", "None") for value in site.options.values("foreach")):
        raise Unsafe("`foreach` is chosen at run time, and cannot be on together with `fused`.")
    explained = {holder for other in sites for holder in other.options.holders}
    dicts: list[Holder] = [*source.all(cst.Dict), *source.calls["dict"], *source.calls["update"]]
    for holder in dicts:
        if holder not in explained and (key := next((k for k, _ in entries(holder) if k in _SWITCHES), None)):
            raise Unsafe(
                f"Line {source.line(holder)} sets `{key}` in a dict, which may override the argument."
            )
    for node in source.all(cst.SimpleString):
        key, item = string(node), source.enclosing(node, cst.Subscript)
        in_default = isinstance(call := source.parent[source.parent[node]], cst.Call) and (
            last_name(call.func) == "setdefault"
        )
        if key in _SWITCHES and (in_default or (item and source.is_target(item))):
            raise Unsafe(f"Line {source.line(node)} sets `{key}` in a dict, which may override the argument.")


def _check_parameters(site: _Site) -> None:
    source = site.source
    # Adam refuses sparse gradients fused or not, so beside a SparseAdam it has only the dense ones.
    if not (site.kinds <= {"Adam", "AdamW"} and source.calls["SparseAdam"]):
        for arg in source.all(cst.Arg):
            if dotted(arg.keyword) in ("sparse", "sparse_grad") and dotted(arg.value) != "False":
                raise Unsafe(f"Line {source.line(arg)} asks for sparse gradients, which cannot be fused.")
    for node in (node for name in _COMPLEX_TYPES for node in source.attributes[name]):
        raise Unsafe(f"Line {source.line(node)} uses a complex type, and complex parameters cannot be fused.")
    for call in source.calls["Parameter"]:
        data = argument(call, 0, "data")
        if data and (kind := re.search(r"complex|sparse|polar|fft|\dj\b", source.plain(data))):
            what = "sparse" if kind[0] == "sparse" else "complex"
            raise Unsafe(f"Line {source.line(call)} makes a {what} parameter, which cannot be fused.")
        if isinstance(data, cst.Subscript) and (len(data.slice) > 1 or "::" in source.plain(data)):
            raise Unsafe(
                f"Line {source.line(call)} makes a parameter of a strided slice, "
                "which the fused CPU kernels update wrongly."
            )
    for node in source.attributes["grad"]:
        value = source.assigned(node)
        if value and dotted(value) != "None":
            raise Unsafe(
                f"Line {source.line(node)} sets a gradient by hand, "
                "and the fused kernels need it to have its parameter's strides."
            )
    for bindings in source.writes.values():
        if library := _OTHER_DEVICES.match(source.imported(bindings[0])):
            raise Unsafe(
                f"The file uses {library[0]}, which may place or step the parameters in its own way."
            )
    if "SGD" in site.kinds and (half := _half_precision(source)):
        raise Unsafe(
            f"Line {source.line(half)} may give 16-bit parameters, which fused SGD gets wrong on the CPU."
        )


def _half_precision(source: Source) -> cst.CSTNode | None:
    for node in (node for name in ("half", "bfloat16", "float16") for node in source.attributes[name]):
        call = source.enclosing(node, cst.Call)
        if not (call and last_name(call.func) == "autocast"):
            return node
    return next((s for s in source.all(cst.SimpleString) if _HALF_NAME.fullmatch(string(s) or "")), None)


def _check_what_a_run_would_show(site: _Site) -> None:
    """Doubts that are mostly unfounded. At a measured site they are left for the gate to settle."""
    source = site.source
    for unknown in site.options.unknown:
        raise Unsafe(f"`**{source.plain(unknown)}` may hold `foreach` or `differentiable`.")
    if move := _later_move(site):
        raise Unsafe(
            f"The parameters reach their device only at line {source.line(move)}; "
            "move the model before the optimizer is made."
        )
    if "Adagrad" in site.kinds and re.search(r"cuda|mps|xpu|\bdevice\b", source.text):
        raise Unsafe("Fused Adagrad runs only on the CPU in torch 2.4, and this job may use another device.")
    if "SGD" in site.kinds and source.calls["from_pretrained"]:
        raise Unsafe("A pretrained model may load in 16 bits, which fused SGD gets wrong on the CPU.")
    momenta = [*site.options.values("momentum"), *filter(None, [argument(site.call, 2)])]
    if "SGD" in site.kinds and any(number(value) != 0 for value in momenta):
        late = (
            r"requires_grad *= *True *(#.*)?\r?$|requires_grad_\((True)?\)|[Uu]nfreeze|[Ee]xperts|ModuleDict"
        )
        if re.search(late, source.text, re.M):
            raise Unsafe(
                "Fused SGD with momentum fails if a parameter gets its first gradient after the others."
            )
    restores = (call for call in source.calls["load_state_dict"] if "opt" in source.plain(call.func).lower())
    if source.calls["GradScaler"] and (restore := next(restores, None)):
        raise Unsafe(
            f"Line {source.line(restore)} may load an unfused optimizer's state, "
            "which a fused one cannot step under a GradScaler."
        )


def _later_move(site: _Site) -> cst.Call | None:
    """The call that first puts the optimizer's model on a device, if it comes after the optimizer."""
    source = site.source
    models = {
        dotted(node.value)
        for node in walk(site.call)
        if isinstance(node, cst.Attribute) and node.attr.value in ("parameters", "named_parameters")
    } - {None}
    for call in source.all(cst.Call):
        moves = isinstance(call.func, cst.Attribute) and call.func.attr.value in ("to", "cuda", "to_empty")
        if not moves or source.scope(call) is not source.scope(site.call):
            continue
        assert isinstance(call.func, cst.Attribute)
        assignment = source.enclosing(call, cst.Assign)
        named = {dotted(call.func.value), dotted(assignment.targets[0].target) if assignment else None}
        if named & models:
            return call if source.line(call) > source.end_line(site.call) else None
    return None


def _fuse(site: _Site) -> dict[cst.CSTNode, cst.CSTNode]:
    source, call, options = site.source, site.call, site.options
    holders = [h for h in options.holders if any(key in ("fused", "foreach") for key, _ in entries(h))]
    if options.open_ended:
        if holders or len(options.open_ended) > 1:
            raise Unsafe("Its options come from several places, one of which may set `foreach` or `fused`.")
        # As a default, so that a caller who passes `fused` still has the last word.
        splat = options.open_ended[0]
        return {splat: cst.parse_expression(f'{{"fused": True, **{source.code(splat)}}}')}
    if not holders:
        return {call: with_argument(source, call, "fused", "True")}
    if len(holders) > 1 or holders[0] in options.shared:
        raise Unsafe(
            f"Line {source.line(holders[-1])} sets `foreach` or `fused` for more than this optimizer."
        )
    return {holders[0]: with_options(holders[0], ("fused", "foreach"), "fused", "True")}


REWRITE = Rewrite(
    name="fused-optimizer",
    rule="unfused-optimizer",
    level="rounding",
    summary="Pass fused=True to Adam, AdamW, SGD and Adagrad.",
    subject="where torch.optim's Adam, AdamW, SGD or Adagrad is constructed",
    triggers=(rb"\btorch\b", rb"\boptim\b", rb"\b(AdamW?|SGD|Adagrad)\b"),
    find=find,
)
