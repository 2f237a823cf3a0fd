"""After the edits: add the imports that they need, and remove what only the old code used."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

import libcst as cst

from flopsan.rewriters.edits import Edit, apply_edits
from flopsan.rewriters.source import Source
from flopsan.rewriters.syntax import dotted, string, walk


def tidy(before: Source, edited: cst.Module, imports: Collection[str]) -> cst.Module:
    for code in sorted(imports):
        edited = _add_import(edited, code)
    was_used = {key for key, binding in _removable(before) if before.references(binding)}
    while True:
        # Parsed anew because edits may put one node in two places, and the index needs a tree.
        after = Source(cst.parse_module(edited.bytes))
        dead = [binding for key, binding in _removable(after) if key in was_used and _unused(after, binding)]
        if not dead:
            return edited
        edited = apply_edits(after, _removals(after, dead))


def _removable(source: Source) -> Iterator[tuple[tuple[str, ...], cst.Name]]:
    """Imports and effect-free local assignments, under keys that stay the same through an edit."""
    for name, bindings in source.writes.items():
        for binding in bindings:
            statement, scope = source.statement(binding), source.scope(binding)
            if isinstance(statement, cst.Import | cst.ImportFrom):
                removable = not isinstance(source.parent.get(source.block(statement)), cst.Try)
            else:
                removable = (
                    isinstance(scope, cst.FunctionDef)
                    and isinstance(statement, cst.Assign)
                    and [target.target for target in statement.targets] == [binding]
                    and name not in source.shared_names
                    and source.is_pure(statement.value)
                )
            if removable:
                outers = source.ancestors(binding)
                path = [o.name.value for o in outers if isinstance(o, cst.FunctionDef | cst.ClassDef)]
                yield (name, *path), binding


def _unused(source: Source, binding: cst.Name) -> bool:
    if source.references(binding):
        return False
    # `__all__` and quoted annotations name things in strings.
    mention = re.compile(rf"{binding.value}($|[.\[])")
    quoted = (node for node in source.all(cst.SimpleString) if mention.match(string(node) or ""))
    return not any(source.enclosing(node, cst.Annotation) or _in_all(source, node) for node in quoted)


def _in_all(source: Source, node: cst.CSTNode) -> bool:
    return source.code(source.statement(node)).startswith("__all__")


def _removals(source: Source, dead: Collection[cst.Name]) -> Iterator[Edit]:
    aliases = {source.enclosing(binding, cst.ImportAlias) for binding in dead}
    for statement in {source.statement(binding) for binding in dead}:
        names: list[cst.ImportAlias] = list(getattr(statement, "names", ()))
        kept = [alias for alias in names if alias not in aliases]
        if kept:
            kept[-1] = kept[-1].with_changes(comma=names[-1].comma)
            yield Edit(0, 0, "", nodes={statement: statement.with_changes(names=kept)})
        else:
            trailing = getattr(source.parent[statement], "trailing_whitespace", None)
            stale = [trailing.comment] if trailing and trailing.comment else []
            yield Edit(0, 0, "", statements={statement: ()}, stale_comments=stale)


def _add_import(module: cst.Module, code: str) -> cst.Module:
    """Put it after the last `import torch...` of the opening imports, or else where they end."""
    position, rank = 0, 0
    for index, line in enumerate(module.body):
        first = line.body[0] if isinstance(line, cst.SimpleStatementLine) else None
        if isinstance(first, cst.Import | cst.ImportFrom):
            torch = any(dotted(node) == "torch" for node in walk(first))
            fit = 1 + torch + (torch and isinstance(first, cst.Import))
            if fit >= rank:
                position, rank = index + 1, fit
        elif index == 0 and isinstance(first, cst.Expr) and isinstance(first.value, cst.BaseString):
            position = 1
        elif rank > 1 or isinstance(line, cst.FunctionDef | cst.ClassDef):
            break
    new = cst.parse_statement(code, module.config_for_parsing)
    return module.with_changes(body=[*module.body[:position], new, *module.body[position:]])
