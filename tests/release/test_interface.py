"""All that a released program may count on is in interface.json, and must still be there.

To add what is new, run this file as a script. Nothing is ever taken out.
"""

import inspect
import json
from pathlib import Path

import click

import flopsan.rewriters
import flopsan.rules
import parity
from flopsan import api
from flopsan.cli.main import main
from flopsan.report import schemas
from flopsan.rules.builtin import RULES

PINNED = Path(__file__).with_name("interface.json")


def python_names():
    for module in (api, flopsan.rules, flopsan.rewriters, parity):
        for name in module.__all__:
            value, parts = getattr(module, name), []
            is_open = inspect.isfunction(value) or name in ("Rule", "Claim", "Suspicion", "Rewrite")
            for at, each in enumerate(inspect.signature(value).parameters.values() if is_open else ()):
                default = (
                    f"={each.default!r}" if isinstance(each.default, (str, int, tuple, type(None))) else ""
                )
                parts.append(f"{f'{at}:' * (each.kind is each.POSITIONAL_OR_KEYWORD)}{each.name}{default}")
            yield f"{module.__name__}.{name}", parts


def commands():
    for name, command in main.commands.items():
        options = [each for each in command.params if isinstance(each, click.Option)]
        flags = [flag for each in options for flag in (*each.opts, *each.secondary_opts)]
        choices = [f"{each.opts[-1]}={one}" for each in options for one in getattr(each.type, "choices", ())]
        yield f"flopsan {name}", flags + choices


def keys():
    for name in schemas.SHAPES:
        for kind, shape in schemas.schema(name)["$defs"].items():
            yield f"JSON {kind}", list(shape["properties"])


def interface():
    return dict([*python_names(), *commands(), *keys(), ("rules", [rule.name for rule in RULES])])


def test_nothing_that_was_released_is_gone():
    now = interface()
    gone = [
        (name, part)
        for name, parts in json.loads(PINNED.read_text()).items()
        for part in (None, *parts)
        if name not in now or (part and part not in now[name])
    ]
    assert gone == []


def test_all_that_is_public_is_pinned():
    pinned = json.loads(PINNED.read_text())
    assert [
        name for name, parts in interface().items() if not set(parts) <= set(pinned.get(name, [None]))
    ] == []


if __name__ == "__main__":
    old = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    both = {
        name: list(dict.fromkeys([*old.get(name, ()), *parts]))
        for name, parts in {**old, **interface()}.items()
    }
    PINNED.write_text(
        "{\n"
        + ",\n".join(f"{json.dumps(name)}: {json.dumps(parts)}" for name, parts in both.items())
        + "\n}\n"
    )
