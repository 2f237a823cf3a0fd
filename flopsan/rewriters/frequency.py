"""How often a statement runs, as far as its own file shows. Doubt counts as less often."""

from __future__ import annotations

import enum
import re

import libcst as cst

from flopsan.rewriters.source import Source
from flopsan.rewriters.syntax import last_name, statements, walk


class Frequency(enum.IntEnum):
    ONCE = 0
    SOME_STEPS = 1
    EACH_STEP = 2
    # Highest, so that one caller which recovers from an error protects a function from its other callers.
    ON_ERROR = 3


_STEP_HOOK = re.compile(
    r"_?(forward|compute_loss|__getitem__|collate(_fn)?|run_step|(before|after)_(train_)?(step|iter)"
    r"|(train(ing)?|val(idation)?|eval|test|predict(ion)?|optimizer)_(one_)?(step|batch|iter)"
    r"|on_(\w+_)?(batch|step|substep)_(start|begin|end)|on_(before|after)_(backward|optimizer_step|zero_grad))"
)
_STEP_WORDS = re.compile(r"\w*(batch|batches|loader|steps?)|it|iters?|iterations?|dl|tokens?")
_OUTER_WORDS = re.compile(
    r"(epoch|episode|fold|trial|seed|run|round|experiment|model|config|checkpoint|ckpt|shard|file|path"
    r"|layer|module|block|param|weight|attempt|task|stage)s?|sizes|retry"
)
_LOADS_OR_MEASURES = re.compile(
    r"from_pretrained|load_state_dict|load_model|load_checkpoint|\w*memory_(allocated|reserved|stats)"
    r"|mem_get_info|benchmark|assert\w+|sleep"
)
_WHOLE_JOBS = re.compile(
    r"main|fit|(train|finetune|evaluate|validate|test)(_model)?|\w*_(epoch|experiment|trial)"
)
_DEVICE_CHECK = re.compile(r"is_available|device_count|is_initialized|cuda|mps|xpu|gpu|cpu", re.I)
_LEAVES = (cst.Break, cst.Return, cst.Raise)


def is_step_hook(function: cst.FunctionDef) -> bool:
    return bool(_STEP_HOOK.fullmatch(function.name.value))


def is_device_check(source: Source, test: cst.BaseExpression) -> bool:
    """Whether a condition only asks which hardware there is, and so is the same at each step."""
    if isinstance(test, cst.BooleanOperation):
        return is_device_check(source, test.left) and is_device_check(source, test.right)
    text = source.plain(test)
    varies = re.search(r"%|mem|oom|clear|empty|free|cache|usage|util", text, re.I)
    return bool(_DEVICE_CHECK.search(text)) and not varies and source.is_pure(test)


def frequency(source: Source, node: cst.CSTNode, seen: tuple[cst.CSTNode, ...] = ()) -> tuple[Frequency, str]:
    """How often the node runs, and why, as a phrase that follows the node's name."""
    restriction = None
    found = Frequency.ONCE, "does not run in a loop"
    child = node
    for outer in source.ancestors(node):
        if isinstance(outer, cst.ExceptHandler | cst.ExceptStarHandler):
            return (
                Frequency.ON_ERROR,
                "runs when an error is handled, where it may be what lets the job go on",
            )
        if isinstance(outer, cst.If) and child is not outer.test and not is_device_check(source, outer.test):
            restriction = restriction or f"depends on `{source.plain(outer.test)}`"
        elif isinstance(outer, cst.MatchCase | cst.IfExp | cst.BooleanOperation):
            restriction = restriction or "depends on a condition"
        elif isinstance(outer, cst.IndentedBlock | cst.SimpleStatementSuite):
            restriction = restriction or _restriction_in_block(source, outer, child)
        elif isinstance(outer, cst.For | cst.While) and child is outer.body:
            if source.enclosing(outer, cst.ExceptHandler):
                continue
            why = _why_not_steps(source, outer)
            found = (Frequency.SOME_STEPS, why) if why else (Frequency.EACH_STEP, "runs at each step")
            break
        elif isinstance(outer, cst.FunctionDef):
            if is_step_hook(outer):
                found = Frequency.EACH_STEP, "runs at each step"
            elif outer not in seen:
                calls = (frequency(source, call, (*seen, outer)) for call in source.callers(outer))
                found = max(calls, default=found)
            break
        elif isinstance(outer, cst.Lambda):
            break
        child = outer
    if restriction and found[0] is Frequency.EACH_STEP:
        return Frequency.SOME_STEPS, f"{restriction}, so it may not run at each step"
    return found


def _restriction_in_block(source: Source, block: cst.BaseSuite, child: cst.CSTNode) -> str | None:
    body = statements(block)
    owner = source.parent[block]
    if isinstance(body[-1], _LEAVES) and not isinstance(owner, cst.FunctionDef):
        scope, loops = source.scope(block), (cst.For, cst.While)
        if any(isinstance(o, loops) and source.scope(o) is scope for o in source.ancestors(block)):
            return "is followed by the end of its loop"
    for statement in body:
        if source.within(statement, child):
            break
        if isinstance(statement, cst.If) and "%" in (test := source.plain(statement.test)):
            last = statements(statement.body)[-1]
            if isinstance(last, cst.Continue | cst.Return):
                return f"depends on `{test}`"
    return None


def _why_not_steps(source: Source, loop: cst.For | cst.While) -> str | None:
    own = [node for node in walk(loop.body) if _loop_of(source, node) is loop]
    called = {last_name(node.func) for node in own if isinstance(node, cst.Call)}
    deleted = " ".join(source.code(node) for node in own if isinstance(node, cst.Del))
    if re.search(r"\b(model|net|pipe|pipeline|trainer)\b", deleted) or "from_pretrained" in called:
        return "frees a whole model between the rounds of its loop"
    if "backward" in called:
        return None
    unit = _unit(source, loop)
    if unit == "step":
        return None
    if unit:
        return f"runs only once for each {unit}"
    if any(isinstance(node, cst.Call) and _runs_a_job(source, node) for node in own):
        return "runs only once for each training or evaluation"
    functions = [f for f in source.all(cst.FunctionDef) if f.name.value in called]
    inner = (node for part in (loop.body, *functions) for node in walk(part))
    if any(isinstance(node, cst.For | cst.While) and _has_steps(source, node) for node in inner):
        return "runs only once for each pass over the steps"
    if called <= {"collect", "empty_cache"} or any(_LOADS_OR_MEASURES.fullmatch(name) for name in called):
        return "is in a loop that loads, waits or measures memory"
    return None


def _runs_a_job(source: Source, call: cst.Call) -> bool:
    """`model.train()` only sets a mode."""
    sets_mode = re.fullmatch(r"(?!.*[Tt]rainer).*\.train\((True|False)?\)", source.plain(call))
    return bool(_WHOLE_JOBS.fullmatch(last_name(call.func))) and not sets_mode


def _loop_of(source: Source, node: cst.CSTNode) -> cst.CSTNode | None:
    if not isinstance(node, cst.Call | cst.Del):
        return None
    return next((o for o in source.ancestors(node) if isinstance(o, cst.For | cst.While)), None)


def _unit(source: Source, loop: cst.For | cst.While) -> str | None:
    """What a loop goes over ("step", "epoch", ...), from the names of its variables or else of its range."""
    for part in (loop.target, loop.iter) if isinstance(loop, cst.For) else (loop.test,):
        for node in walk(part):
            labelled = isinstance(node, cst.Name) and (arg := source.enclosing(node, cst.Arg)) and arg.keyword
            if not isinstance(node, cst.Name) or labelled or node.value == "batch_size":
                continue
            if isinstance(outer := source.parent[node], cst.Attribute) and outer.value is node:
                continue
            # The head of a name comes last (`batch_sizes`), or before "per" (`steps_per_epoch`).
            for word in reversed(node.value.lower().split("_per_")[0].split("_")):
                if _STEP_WORDS.fullmatch(word):
                    return "step"
                if _OUTER_WORDS.fullmatch(word):
                    return word.removesuffix("s")
    return None


def _has_steps(source: Source, loop: cst.For | cst.While) -> bool:
    calls = (node for node in walk(loop.body) if isinstance(node, cst.Call))
    return _unit(source, loop) == "step" or any(last_name(call.func) == "backward" for call in calls)
