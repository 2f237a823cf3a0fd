"""The probe's entry point, called at the start of every Python process of a job."""

from __future__ import annotations

import json


def attach(plan_path: str) -> None:
    with open(plan_path, encoding="utf-8") as file:
        plan = json.load(file)
    from . import redirect, trackers  # type: ignore[attr-defined]

    redirect.install(plan["redirect"])
    trackers.switch_off()
