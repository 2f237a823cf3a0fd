"""Where a variable's value comes from and where it goes, within one function. Doubt is never hidden."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import libcst as cst

from flopsan.rewriters.source import Source
from flopsan.rewriters.syntax import Statement, argument, dotted, last_name, statements, walk


def is_mutated(source: Source, node: cst.CSTNode) -> bool:
    """Whether this use changes the tensor in place: `x += 1`, `x[i] = 1`, `x[i].add_(1)`, `f(out=x)`."""
    outer = source.parent[node]
    if isinstance(outer, cst.AugAssign):
        return outer.target is node
    if isinstance(outer, cst.Subscript) and outer.value is node:
        return source.is_target(outer) or is_mutated(source, outer)
    if isinstance(outer, cst.Attribute):
        name = outer.attr.value
        if name == "data":
            return source.is_target(outer) or is_mutated(source, outer)
        return name.endswith("_") and not name.endswith("__")
    if isinstance(outer, cst.Arg) and isinstance(call := source.parent[outer], cst.Call):
        in_place = last_name(call.func).endswith("_") or dotted(argument(call, None, "inplace")) == "True"
        return dotted(outer.keyword) == "out" or (in_place and outer is call.args[0])
    return False


def changes(source: Source, statement: cst.CSTNode, name: str) -> list[cst.Name]:
    """The places in a statement that rebind the variable or change its tensor."""
    mutated = (read for read in source.reads.get(name, ()) if is_mutated(source, read))
    nodes = dict.fromkeys((*source.writes.get(name, ()), *mutated))
    return [node for node in nodes if source.within(node, statement)]


def preceding(source: Source, statement: Statement) -> list[Statement]:
    """The statements before this one in its block, nearest first."""
    body = statements(source.block(statement))
    return body[: body.index(statement)][::-1]


def definition(source: Source, read: cst.Name) -> cst.Name | None:
    """The one binding whose value a read is sure to see, unchanged."""
    name, scope = read.value, source.scope(read)
    bindings = source.bindings(name, read)
    if name in source.shared_names or not bindings:
        return None
    if source.scope(bindings[0]) is not scope:
        return bindings[0] if len(bindings) == 1 else None
    statement = source.statement(read)
    while True:
        for earlier in preceding(source, statement):
            if found := changes(source, earlier, name):
                plain = isinstance(earlier, cst.Assign | cst.AnnAssign) and found[0] in bindings
                return found[0] if plain and len(found) == 1 else None
        if (block := source.block(statement)) is source.module:
            return None
        statement = source.statement(block)
        if statement is scope:
            return next((b for b in bindings if isinstance(source.parent[b], cst.Param)), None)
        if not isinstance(statement, cst.If | cst.With) and changes(source, statement, name):
            return None


def value_of(source: Source, node: cst.BaseExpression) -> cst.BaseExpression | None:
    """The one expression that a variable or `self.attribute` holds here."""
    if isinstance(node, cst.Name):
        binding = definition(source, node)
        return source.assigned(binding) if binding else None
    values = source.values(node)
    return values[0] if values and len(values) == 1 else None


def readers(source: Source, statement: Statement, name: str) -> Iterator[cst.Name]:
    """Every read that may see the value which a statement gives to a variable."""
    scope = source.scope(statement)
    bindings = source.bindings(name, statement)
    reads = [read for read in source.reads.get(name, ()) if source.bindings(name, read) == bindings]
    yield from (
        read for read in reads if source.scope(read) is not scope and _is_deferred(source, read, scope)
    )

    def until_rebound(following: list[Statement]) -> Iterator[cst.Name | None]:
        for later in following:
            yield from (read for read in reads if source.within(read, later))
            rebinds = isinstance(later, cst.Assign) and any(source.within(b, later) for b in bindings)
            if rebinds or isinstance(later, cst.Return):
                yield None
                return
            if isinstance(later, cst.BaseCompoundStatement | cst.Break | cst.Continue) and _jumps(later):
                yield from reads
                return

    while True:
        block = source.block(statement)
        body = statements(block)
        owner = source.statement(block) if block is not source.module else None
        if isinstance(owner, cst.Try | cst.TryStar):
            # A handler may start anywhere.
            yield from (
                read for read in reads if source.within(read, owner) and not source.within(read, block)
            )
        for read in until_rebound(body[body.index(statement) + 1 :]):
            if read is None:
                return
            yield read
        if owner is None or owner is scope:
            return
        if isinstance(owner, cst.For | cst.While):
            yield from filter(None, until_rebound(body))
            yield from (
                read for read in reads if source.within(read, owner) and not source.within(read, block)
            )
        statement = owner


def _is_deferred(source: Source, read: cst.Name, scope: cst.CSTNode) -> bool:
    for outer in source.ancestors(read):
        if outer is scope:
            break
        if isinstance(outer, cst.FunctionDef | cst.Lambda | cst.GeneratorExp):
            return True
    return False


def _jumps(statement: Statement) -> bool:
    """Whether it may leave the enclosing loop's body early, past the next assignment."""
    if isinstance(statement, cst.For | cst.While):
        return False
    return any(isinstance(node, cst.Break | cst.Continue) for node in walk(statement))


def change_between(
    source: Source, expression: cst.CSTNode, end: Statement, ignored: Collection[Statement]
) -> cst.CSTNode | None:
    """A place, after the expression and before a statement, that changes something which it reads."""
    start = source.statement(expression)
    first, last = (source.line(expression), source.column(expression)), (source.line(end), source.column(end))
    for part in walk(expression):
        if not (path := dotted(part)) or (isinstance(part, cst.Name) and part not in source.reads[path]):
            continue
        others: list[cst.Name] | list[cst.Attribute]
        if isinstance(part, cst.Attribute):
            others = [other for other in source.attributes[part.attr.value] if dotted(other) == path]
        else:
            others = [*source.writes.get(path, ()), *source.reads[path]]
        for other in others:
            between = first < (source.line(other), source.column(other)) < last
            moved = source.statement(other) is start or source.statement(other) in ignored
            if between and not moved and (source.is_target(other) or is_mutated(source, other)):
                return other
    return None
