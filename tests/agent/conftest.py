"""A job that is never run: the source says what each line costs, and a stand-in for the gate adds it up."""

import re
from dataclasses import fields

import libcst as cst
import pytest

from flopsan.agent.bench import Usage
from flopsan.agent.gate import Verdict
from flopsan.agent.sameness import Parity
from flopsan.agent.speedup import Speedup
from flopsan.agent.timing import Timing
from flopsan.rewriters import Edit, Rewrite
from flopsan.rules.finding import Finding

MS = 1_000_000


class Pretend:
    """`slow("rule", 30)` takes 30 ms, and its rule's rewrite makes it `fast("rule", 0)`.

    `left=5` is what the fast one still takes, `wrong=True` makes it fail parity, and `after="other"` hides
    the finding until that rule has been fixed. `moot="other"` costs nothing from then on.
    """

    NOISE = 0.04

    def rewrite(self, name, level="exact", **options):
        def find(source, lines):
            for call in source.calls["slow"]:
                if call.args[0].value.evaluated_value == name:
                    keywords = {each.keyword.value: each.value for each in call.args if each.keyword}
                    left = (
                        cst.Integer(source.option)
                        if source.option
                        else keywords.get("left", cst.Integer("0"))
                    )
                    new = call.with_changes(
                        func=cst.Name("fast"), args=[call.args[0], cst.Arg(left), *call.args[2:]]
                    )
                    yield Edit(source.line(call), source.line(call), "It is slow.", nodes={call: new})

        return Rewrite(name, name, level, f"Make {name} fast.", "slow", (), find, **options)

    def calls(self, text):
        def call(kind):
            return lambda rule, ms, **facts: {"kind": kind, "rule": rule, "ms": ms, **facts}

        found = []
        for number, line in enumerate(text.decode().splitlines(), 1):
            if re.match(r"(slow|fast)\(", line):
                found.append(
                    {**eval(line, {"slow": call("slow"), "fast": call("fast")}), "line": number, "text": line}
                )
        fixed = {each["rule"] for each in found if each["kind"] == "fast"}
        return [
            {
                **each,
                "ms": each["ms"] * (each.get("moot") not in fixed),
                "hidden": each.get("after", "") not in {*fixed, ""},
            }
            for each in found
        ]

    def step_ms(self, text):
        return sum(each["ms"] for each in self.calls(text))

    def findings(self, text):
        blank, total = dict.fromkeys(field.name for field in fields(Finding)), self.step_ms(text)
        return tuple(
            Finding(
                **blank
                | {"id": each["text"], "rule": each["rule"], "rewrite": each["rule"], "source": each["text"]}
                | {
                    "file": "train.py",
                    "line": each["line"],
                    "end_line": each["line"],
                    "related": (),
                    "ranks": (0,),
                }
                | {"cost_ns": each["ms"] * MS, "share": each["ms"] / total, "message": "It <b>waits</b>."}
                | {"confidence": "high", "evidence": "measured"}
            )
            for each in self.calls(text)
            if each["kind"] == "slow" and each["ms"] and not each["hidden"] and each["rule"] != "work"
        )

    def check(self, text, level):
        for each in self.calls(text):
            if each["kind"] == "fast" and (
                each.get("wrong") or (each.get("shuffles") and level != "behaviour")
            ):
                return Verdict("parity-failed", "the loss differs", Parity(False, "the loss differs"))
        return None

    def time(self, before, after):
        ms = self.step_ms(before), self.step_ms(after)
        ratio = ms[0] / ms[1]
        speedup = Speedup(ratio, ratio * (1 - self.NOISE), ratio * (1 + self.NOISE))
        name = "faster" if speedup.low > 1 else "slower" if speedup.high < 1 else "no-change"
        return Verdict(
            name, "", Parity(True), Timing(speedup, *(Usage(each * MS, 1, MS, 1, 0) for each in ms))
        )


@pytest.fixture
def pretend():
    return Pretend()
