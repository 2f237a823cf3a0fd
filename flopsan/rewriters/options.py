"""A call's keyword arguments, wherever they are written: in the call, or in dicts that it unpacks."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from flopsan.rewriters.source import Source
from flopsan.rewriters.syntax import Unsafe, argument, dotted, last_name, string, term

# A call or a dict display: something that lists keys with their values.
Holder = cst.Call | cst.Dict


@dataclass
class Options:
    holders: list[Holder] = field(default_factory=list)
    # Holders that other code reads too, or that are one choice of several: editing them is not local.
    shared: list[Holder] = field(default_factory=list)
    # `**values` that may hold keys which this file does not show, and those of which it shows nothing.
    open_ended: list[cst.BaseExpression] = field(default_factory=list)
    unknown: list[cst.BaseExpression] = field(default_factory=list)

    def values(self, key: str) -> list[cst.BaseExpression]:
        return [value for holder in self.holders for name, value in entries(holder) if name == key]


def entries(holder: Holder) -> list[tuple[str | None, cst.BaseExpression]]:
    return [(_key(item), item.value) for item in _items(holder)]


def options_of(source: Source, call: cst.Call) -> Options:
    options = Options([call])
    for arg in call.args:
        if arg.star == "**" and not _collect(source, arg.value, options, shared=False):
            options.open_ended.append(arg.value)
            callers = _callers_that_fill(source, arg.value)
            options.holders += callers
            options.shared += callers
            if not callers:
                options.unknown.append(arg.value)
    return options


def _collect(source: Source, node: cst.BaseExpression, options: Options, shared: bool) -> bool:
    """Add the holders behind an unpacked value, and say whether they show all of its keys."""
    if isinstance(node, cst.Dict) or (
        isinstance(node, cst.Call) and source.qualified(node.func) == "builtins.dict"
    ):
        if node in options.holders:
            return False
        options.holders.append(node)
        if shared:
            options.shared.append(node)
        rest = [item for item in _items(node) if _key(item) is None]
        if any(isinstance(item, cst.DictElement) for item in rest):
            return False
        return all([_collect(source, item.value, options, shared) for item in rest])  # noqa: C419 (visit all)
    if isinstance(node, cst.IfExp):
        return all([_collect(source, side, options, True) for side in (node.body, node.orelse)])  # noqa: C419
    if isinstance(node, cst.Subscript) and isinstance(index := node.slice[0].slice, cst.Index):
        tables, key = source.values(node.value) or [], string(index.value)
        if key and len(tables) == 1 and isinstance(tables[0], cst.Dict | cst.Call):
            inner = dict(entries(tables[0])).get(key)
            return inner is not None and _collect(source, inner, options, True)
    values = source.values(node)
    if not values or any(source.within(node, value) or dotted(value) for value in values):
        return False
    if isinstance(node, cst.Attribute):
        uses: list[Any] = [use for use in source.attributes[node.attr.value] if not source.is_target(use)]
    else:
        uses = source.references(source.bindings(last_name(node), node)[0])
    shared = shared or len(values) > 1 or len(uses) > 1
    complete = all([_collect(source, value, options, shared) for value in values])  # noqa: C419
    return complete and not any(_adds_unknown_keys(source, use) for use in uses)


def _adds_unknown_keys(source: Source, use: cst.CSTNode) -> bool:
    outer = source.parent[use]
    if isinstance(outer, cst.Subscript) and source.is_target(outer):
        index = outer.slice[0].slice
        return not (isinstance(index, cst.Index) and string(index.value))
    if isinstance(outer, cst.Attribute) and outer.attr.value == "update":
        call = source.parent[outer]
        return not (isinstance(call, cst.Call) and all(arg.keyword for arg in call.args))
    return False


def _callers_that_fill(source: Source, node: cst.BaseExpression) -> list[cst.Call]:
    """For a function's own `**kwargs`, its calls in this file, if each spells out its keywords."""
    function = source.scope(node)
    if not isinstance(function, cst.FunctionDef) or not (kwargs := function.params.star_kwarg):
        return []
    if not isinstance(node, cst.Name) or source.bindings(node.value, node) != [kwargs.name]:
        return []
    callers = source.callers(function)
    return [] if any(arg.star == "**" for call in callers for arg in call.args) else callers


def with_argument(source: Source, call: cst.Call, key: str, value: str) -> cst.Call:
    """The call with one more keyword, on a line of its own if each argument has one."""
    if not call.args:
        return call.with_changes(args=[_argument(key, value)])
    *rest, last = call.args
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        last = last.with_changes(
            value=last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        )
    new = _argument(key, value)
    gaps = [call.whitespace_before_args, *(getattr(arg.comma, "whitespace_after", None) for arg in rest)]
    starts_line = isinstance(gaps[-1], cst.ParenthesizedWhitespace)
    ends_line = source.end_line(call) > source.end_line(call.args[-1].value)
    after = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else last.whitespace_after_arg
    if starts_line and isinstance(gap := gaps[-1], cst.ParenthesizedWhitespace):
        # A comment after the last argument stays with it.
        first_line = cst.TrailingWhitespace()
        if ends_line and isinstance(after, cst.ParenthesizedWhitespace):
            first_line, after = after.first_line, after.with_changes(first_line=first_line)
        comma = cst.Comma(whitespace_after=gap.with_changes(first_line=first_line, empty_lines=()))
    else:
        comma = cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
    if isinstance(last.comma, cst.Comma):
        new = new.with_changes(comma=cst.Comma(whitespace_after=after))
    else:
        new = new.with_changes(whitespace_after_arg=after)
    last = last.with_changes(comma=comma, whitespace_after_arg=cst.SimpleWhitespace(""))
    return call.with_changes(args=[*rest, last, new])


def with_options(holder: Holder, replaced: Collection[str], key: str, value: str) -> Holder:
    """The holder with `key` in the place of the first of the `replaced` keys, and without the others."""
    items = _items(holder)
    first, *others = [item for item in items if _key(item) in replaced]
    if isinstance(first, cst.Arg):
        new = first.with_changes(keyword=cst.Name(key), value=cst.parse_expression(value))
    else:
        quote = first.key.quote
        new = first.with_changes(key=cst.SimpleString(quote + key + quote), value=cst.parse_expression(value))
    kept = [new if item is first else item for item in items if item not in others]
    if items[-1] in others:
        kept[-1] = kept[-1].with_changes(comma=items[-1].comma)
    return holder.with_changes(**{"args" if isinstance(holder, cst.Call) else "elements": kept})


def with_keyword(source: Source, call: cst.Call, key: str, value: str) -> cst.Call:
    """The call with a keyword set, whether or not it had it."""
    if argument(call, None, key):
        return cst.ensure_type(with_options(call, [key], key, value), cst.Call)
    return with_argument(source, call, key, value)


def _argument(key: str, value: str) -> cst.Arg:
    return cst.ensure_type(cst.parse_expression(f"f({key}={value})"), cst.Call).args[0]


def _items(holder: Holder) -> list[Any]:
    return list(holder.args if isinstance(holder, cst.Call) else holder.elements)


def _key(item: cst.CSTNode) -> str | None:
    if isinstance(item, cst.Arg):
        return dotted(item.keyword)
    return string(item.key) if isinstance(item, cst.DictElement) else None


def with_arguments(source: Source, call: cst.Call, arguments: Mapping[str, str]) -> cst.Call:
    """The call with several more keywords, laid out as `with_argument` lays out one."""
    first, *others = arguments.items()
    call = with_argument(source, call, *first)
    for key, value in others:
        *rest, last = call.args
        new = _argument(key, value).with_changes(
            comma=last.comma, whitespace_after_arg=last.whitespace_after_arg
        )
        gap = (
            cst.ensure_type(rest[-1].comma, cst.Comma).whitespace_after if rest else cst.SimpleWhitespace(" ")
        )
        if isinstance(gap, cst.ParenthesizedWhitespace):
            gap = gap.with_changes(first_line=cst.TrailingWhitespace())
        last = last.with_changes(
            comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace("")
        )
        call = call.with_changes(args=[*rest, last, new])
    return call


def with_defaults(
    source: Source, call: cst.Call, options: Options, arguments: Mapping[str, str]
) -> dict[cst.CSTNode, cst.CSTNode]:
    """Edits that add keywords to a call. An unpacked dict whose keys are not all known has the last word."""
    if not options.open_ended:
        return {call: with_arguments(source, call, arguments)}
    if len(options.open_ended) > 1:
        raise Unsafe(f"Its options come from several places, which may set `{next(iter(arguments))}`.")
    splat, own = options.open_ended[0], "".join(f'"{key}": {value}, ' for key, value in arguments.items())
    return {splat: cst.parse_expression(f"{{{own}**{term(source.code(splat))}}}")}
