"""What a rewrite asks for, and the one pass that carries it out and keeps comments and layout."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from flopsan.rewriters.source import Source
from flopsan.rewriters.syntax import Statement

_PRAGMA = re.compile(r"#\s*(noqa|type:|pylint:|pyright:|fmt:|pragma:)")


@dataclass(frozen=True)
class Edit:
    """One site, rewritten."""

    line: int
    end_line: int
    reason: str
    # The lines of code that take each statement's place; none removes it. A line may be a comment.
    statements: Mapping[Statement, Sequence[str]] = field(default_factory=dict)
    nodes: Mapping[cst.CSTNode, cst.CSTNode] = field(default_factory=dict)
    stale_comments: Collection[cst.Comment] = ()
    imports: Collection[str] = ()
    # Lines elsewhere by which a finding may name this site.
    other_lines: Collection[int] = ()


@dataclass(frozen=True)
class Refusal:
    """One site, left alone. A quiet refusal is reported only if the site was asked for."""

    line: int
    end_line: int
    reason: str
    quiet: bool = False


class Unsafe(Exception):
    """A precondition does not hold. The message is the reason that the user reads."""


def apply_edits(source: Source, edits: Iterable[Edit]) -> cst.Module:
    return source.module.visit(_Editor(source, list(edits)))


class _Editor(cst.CSTTransformer):
    def __init__(self, source: Source, edits: Sequence[Edit]) -> None:
        self.source = source
        self.statements = {node: lines for edit in edits for node, lines in edit.statements.items()}
        self.nodes = {old: new for edit in edits for old, new in edit.nodes.items()}
        self.stale = {comment for edit in edits for comment in edit.stale_comments}
        self.touched = {outer for node in (*self.statements, *self.nodes) for outer in source.ancestors(node)}
        self.emptied: set[cst.CSTNode] = set()

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self.touched

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if original_node in self.nodes:
            return self.nodes[original_node]
        if original_node not in self.touched:
            return original_node
        if isinstance(original_node, cst.Module | cst.IndentedBlock):
            return self._block(original_node, updated_node)
        if isinstance(original_node, cst.SimpleStatementSuite):
            body = self._joined(original_node.body, updated_node.body)
            return self._or_pass(original_node, updated_node.with_changes(body=body))
        if isinstance(original_node, cst.If) and self._is_gone(original_node.orelse):
            return updated_node.with_changes(orelse=None)
        return updated_node

    def _or_pass(self, original: cst.CSTNode, block: Any) -> Any:
        if block.body or isinstance(block, cst.Module):
            return block
        self.emptied.add(original)
        if isinstance(block, cst.SimpleStatementSuite):
            return block.with_changes(body=[cst.Pass()])
        return block.with_changes(body=[cst.SimpleStatementLine([cst.Pass()], block.footer)], footer=())

    def _is_gone(self, node: cst.CSTNode | None) -> bool:
        """Whether it was removed, or is only a header over blocks that were emptied."""
        if isinstance(node, Statement) and node in self.statements:
            return not self.statements[node]
        if isinstance(node, cst.Else):
            return node.body in self.emptied
        if isinstance(node, cst.If):
            rest_is_gone = node.orelse is None or self._is_gone(node.orelse)
            return node.body in self.emptied and rest_is_gone and self.source.is_pure(node.test)
        if isinstance(node, cst.With) and node.body in self.emptied:
            opened = [item.item.func if isinstance(item.item, cst.Call) else None for item in node.items]
            inert = ("torch.no_grad", "torch.inference_mode", "torch.cuda.device")
            return all(self.source.qualified(function) in inert for function in opened)
        return False

    def _block(self, original: cst.Module | cst.IndentedBlock, updated: Any) -> Any:
        body: list[Any] = []
        carried: list[cst.EmptyLine] = []
        removed = False
        for old, new in zip(original.body, updated.body, strict=True):
            lines = self._lines(old, new)
            if not lines:
                said = {line.comment.value for line in carried if line.comment}
                news = [
                    line for line in self._remains(old) if not (line.comment and line.comment.value in said)
                ]
                carried = _merge(carried, news)
                removed = True
                continue
            if removed:
                leading = _merge(carried, lines[0].leading_lines)
                while not body and leading and leading[0].comment is None:
                    leading.pop(0)
                lines[0] = lines[0].with_changes(leading_lines=leading)
            body.extend(lines)
            carried, removed = [], False
        while carried and carried[-1].comment is None:
            carried.pop()
        return self._or_pass(original, updated.with_changes(body=body, footer=[*carried, *updated.footer]))

    def _lines(self, old: cst.CSTNode, new: Any) -> list[Any]:
        if not isinstance(old, cst.SimpleStatementLine):
            return [] if self._is_gone(old) else [new]
        if not any(small in self.statements for small in old.body):
            return [new]
        if len(old.body) > 1:
            body = self._joined(old.body, new.body)
            return [new.with_changes(body=body)] if body else []
        lines, leading = [], list(old.leading_lines)
        for code in self.statements[old.body[0]]:
            if code.startswith("#"):
                leading.append(cst.EmptyLine(comment=cst.Comment(code)))
            else:
                lines.append(cst.SimpleStatementLine([self._parse(code)], leading))
                leading = []
        if lines:
            lines[-1] = lines[-1].with_changes(trailing_whitespace=old.trailing_whitespace)
        return lines

    def _joined(self, olds: Sequence[cst.BaseSmallStatement], news: Sequence[Any]) -> list[Any]:
        body = []
        for old, new in zip(olds, news, strict=True):
            if old in self.statements:
                body += [self._parse(code) for code in self.statements[old] if not code.startswith("#")]
            else:
                body.append(new)
        if body and olds[-1] in self.statements:
            body[-1] = body[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
        return body

    def _parse(self, code: str) -> cst.BaseSmallStatement:
        line = cst.parse_statement(code, self.source.module.config_for_parsing)
        return cst.ensure_type(line, cst.SimpleStatementLine).body[0]

    def _remains(self, statement: Any) -> list[cst.EmptyLine]:
        """The blank lines above a removed statement, and the comments on it that still say something."""
        lines = [line for line in statement.leading_lines if line.comment not in self.stale]
        for comment in self.source.all(cst.Comment):
            above = self.source.parent[comment] in statement.leading_lines
            wanted = not above and comment not in self.stale and not _PRAGMA.match(comment.value)
            if wanted and self.source.within(comment, statement):
                lines.append(cst.EmptyLine(comment=comment))
        return lines


def _merge(first: Sequence[cst.EmptyLine], second: Sequence[cst.EmptyLine]) -> list[cst.EmptyLine]:
    """Join two runs of blank lines and comments; where blank lines meet, keep the longer gap."""
    head, tail = list(first), list(second)
    for line in second:
        if line.comment is not None or not head or head[-1].comment is not None:
            break
        head.pop()
    return head + tail
