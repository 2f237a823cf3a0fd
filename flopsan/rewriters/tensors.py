"""What the source shows of a tensor: the operation that made it and its shape."""

from __future__ import annotations

import re
from dataclasses import dataclass

import libcst as cst

from flopsan.rewriters.flow import definition, value_of
from flopsan.rewriters.source import Source
from flopsan.rewriters.syntax import argument, dotted, integer, last_name, number, string

# Each size as it is spelt in the source, or None where only the axis is known.
Shape = tuple[str | None, ...]

_TORCH_FUNCTION = re.compile(r"(?:torch(?:\.nn\.functional|\.nn|\.special)?|einops)\.(\w+)")
_KEEPS_SHAPE = re.compile(
    r"contiguous|to|type(_as)?|float|half|bool|long|cuda|clone|detach|tril_?|triu_?|logical_not|eq|ne"
    r"|normalize|Parameter|(ones|zeros|full)_like|exp|dropout"
)
_TAKES_SIZES = ("view", "reshape", "expand")
_FACTORIES = ("ones", "zeros", "empty", "full", "rand", "randn")


@dataclass(frozen=True)
class Operation:
    """`torch.f(x, ...)` and `x.f(...)` in one form."""

    name: str
    operand: cst.BaseExpression
    call: cst.Call
    first_position: int

    def argument(self, position: int | None, *keywords: str) -> cst.BaseExpression | None:
        return argument(self.call, None if position is None else position + self.first_position, *keywords)

    def sizes(self) -> list[cst.BaseExpression] | None:
        """The arguments of `f(a, b)` or `f((a, b))`; None if their number is not plain to see."""
        return _listed([arg for arg in self.call.args[self.first_position :] if not arg.keyword])


def operation(source: Source, node: cst.CSTNode) -> Operation | None:
    if not isinstance(node, cst.Call):
        return None
    if name := source.qualified(node.func):
        match, operand = _TORCH_FUNCTION.fullmatch(name), argument(node, 0, "input")
        return Operation(match[1], operand, node, 1) if match and operand else None
    if isinstance(node.func, cst.Attribute) and dotted(node.func.value) != "self":
        return Operation(node.func.attr.value, node.func.value, node, 0)
    return None


def layers(source: Source, node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """What a callable may have been made as: `nn.Dropout(p)` for `self.dropout`. Empty if unknown."""
    if isinstance(node, cst.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, cst.Call):
        return [node]
    found = []
    for value in source.values(node) or ():
        found += [value.body, value.orelse] if isinstance(value, cst.IfExp) else [value]
    return found


def layer_kinds(source: Source, node: cst.BaseExpression) -> set[str]:
    """The torch.nn classes among `layers`, with "None" for None and "" for anything else."""
    kinds = set()
    for layer in layers(source, node):
        name = source.qualified(layer.func) if isinstance(layer, cst.Call) else ""
        ours = name.startswith("torch.nn.")
        kinds.add(name.rpartition(".")[2] if ours else "None" if dotted(layer) == "None" else "")
    return kinds


def shape(source: Source, node: cst.BaseExpression | None, depth: int = 0) -> Shape | None:
    if node is None or depth > 24:
        return None
    if isinstance(node, cst.Name):
        return _variable_shape(source, node, depth + 1)
    if isinstance(node, cst.Attribute):
        if node.attr.value == "mT":
            return _swapped(shape(source, node.value, depth + 1), -2, -1)
        return shape(source, value_of(source, node), depth + 1)
    if isinstance(node, cst.UnaryOperation):
        return shape(source, node.expression, depth + 1)
    if isinstance(node, cst.Comparison) and number(node.comparisons[0].comparator) is not None:
        return shape(source, node.left, depth + 1)
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Multiply | cst.Divide):
        uniform = number(node.right) is not None or "scal" in last_name(node.right)
        return shape(source, node.left, depth + 1) if uniform else None
    if isinstance(node, cst.Subscript):
        return _indexed(shape(source, node.value, depth + 1), node)
    if isinstance(node, cst.Call):
        return _call_shape(source, node, depth + 1)
    return None


def _variable_shape(source: Source, read: cst.Name, depth: int) -> Shape | None:
    binding = definition(source, read)
    if binding is None:
        return None
    for use in source.references(binding):
        # B, T, C = x.shape
        statement = source.statement(use)
        if not isinstance(statement, cst.Assign) or not isinstance(
            sizes := statement.targets[0].target, cst.Tuple
        ):
            continue
        unpacks = source.plain(statement.value) in (f"{read.value}.shape", f"{read.value}.size()")
        whole = all(isinstance(element, cst.Element) for element in sizes.elements)
        if unpacks and whole and definition(source, use) is binding:
            return tuple(_size(source, element.value) for element in sizes.elements)
    if value := source.assigned(binding):
        return shape(source, value, depth)
    # q, k, v = qkv.chunk(3, dim=-1)
    statement = source.statement(binding)
    if not isinstance(statement, cst.Assign):
        return None
    if isinstance(statement.value, cst.GeneratorExp | cst.ListComp):
        return shape(source, statement.value.elt, depth)
    if isinstance(call := statement.value, cst.Call) and source.qualified(call.func) == "builtins.map":
        function = argument(call, 0)
        return shape(source, function.body, depth) if isinstance(function, cst.Lambda) else None
    op = operation(source, statement.value)
    if op and op.name in ("chunk", "split"):
        return _with_axis(shape(source, op.operand, depth), op.argument(1, "dim"), (None,))
    if op and op.name == "unbind":
        return _with_axis(shape(source, op.operand, depth), op.argument(0, "dim"), ())
    return _with_axis(shape(source, statement.value, depth), None, ())


def _call_shape(source: Source, call: cst.Call, depth: int) -> Shape | None:
    if source.qualified(call.func).removeprefix("torch.") in _FACTORIES:
        positional = [arg for arg in call.args if not arg.keyword]
        sizes = _listed(positional[:1] if last_name(call.func) == "full" else positional)
        return tuple(_size(source, size) for size in sizes) if sizes else None
    if layer_kinds(source, call.func) in ({"Linear"}, {"LayerNorm"}):
        return _with_axis(shape(source, argument(call, 0), depth), cst.parse_expression("-1"), (None,))
    op = operation(source, call)
    if op is None:
        return _returned_shape(source, call, depth)
    if op.name in _TAKES_SIZES:
        sizes = op.sizes()
        return tuple(_size(source, size) for size in sizes) if sizes else None
    if op.name == "rearrange" and "..." not in (pattern := string(op.argument(0, "pattern")) or "..."):
        return (None,) * len(re.findall(r"\([^)]*\)|\w+", pattern.partition("->")[2]))
    inner = shape(source, op.operand, depth)
    if op.name == "permute" and (sizes := op.sizes()):
        axes = [integer(size) for size in sizes]
        known = inner if inner and len(inner) == len(axes) else (None,) * len(axes)
        return tuple(known[a] if a is not None and abs(a) < len(axes) else None for a in axes)
    if op.name in ("transpose", "swapaxes"):
        return _swapped(inner, integer(op.argument(0, "dim0")), integer(op.argument(1, "dim1")))
    if op.name == "unsqueeze" and inner and (axis := integer(op.argument(0, "dim"))) is not None:
        axis %= len(inner) + 1
        return (*inner[:axis], "1", *inner[axis:])
    return inner if _KEEPS_SHAPE.fullmatch(op.name) else None


def _returned_shape(source: Source, call: cst.Call, depth: int) -> Shape | None:
    """The rank of what a function of this file returns, as in `self.split_heads(q)`."""
    functions = [f for f in source.all(cst.FunctionDef) if f.name.value == last_name(call.func)]
    returns = [node for node in source.all(cst.Return) if source.scope(node) in functions]
    found = shape(source, returns[0].value, depth + 4) if len(returns) == 1 else None
    return found and (None,) * len(found)


def _listed(args: list[cst.Arg]) -> list[cst.BaseExpression] | None:
    if len(args) == 1 and isinstance(group := args[0].value, cst.Tuple | cst.List):
        whole = all(isinstance(element, cst.Element) for element in group.elements)
        return [element.value for element in group.elements] if whole else None
    # One argument may be a whole shape.
    return [arg.value for arg in args] if len(args) > 1 and not any(arg.star for arg in args) else None


def _size(source: Source, node: cst.BaseExpression) -> str | None:
    """A size's spelling, unless the same spelling could mean another number elsewhere in the function."""
    if isinstance(node, cst.Name) and len(source.bindings(node.value, node)) > 1:
        return None
    return None if integer(node) == -1 else source.plain(node)


def _swapped(inner: Shape | None, first: int | None, second: int | None) -> Shape | None:
    if not inner or first is None or second is None:
        return None
    sizes = list(inner)
    first, second = first % len(sizes), second % len(sizes)
    sizes[first], sizes[second] = sizes[second], sizes[first]
    return tuple(sizes)


def _with_axis(inner: Shape | None, axis: cst.BaseExpression | None, sizes: Shape) -> Shape | None:
    index = 0 if axis is None else integer(axis)
    if not inner or index is None:
        return None
    index %= len(inner)
    return (*inner[:index], *sizes, *inner[index + 1 :])


def _indexed(inner: Shape | None, node: cst.Subscript) -> Shape | None:
    if inner is None:
        return None
    left: list[str | None] = list(inner)
    sizes: list[str | None] = []
    for position, element in enumerate(node.slice):
        index = element.slice
        if isinstance(index, cst.Index) and dotted(index.value) == "None":
            sizes.append("1")
        elif isinstance(index, cst.Index) and isinstance(index.value, cst.Ellipsis):
            later = sum(dotted(getattr(e.slice, "value", None)) != "None" for e in node.slice[position + 1 :])
            while len(left) > later:
                sizes.append(left.pop(0))
        elif left and isinstance(index, cst.Slice):
            size = left.pop(0)
            sizes.append(None if index.lower or index.upper or index.step else size)
        elif left and isinstance(index, cst.Index) and integer(index.value) is not None:
            left.pop(0)
        else:
            return None
    return (*sizes, *left)
