"""Switches off experiment trackers and hub uploads: a ten-step run is not an experiment."""

from __future__ import annotations

import os

ENVIRONMENT = {"WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1"}


def switch_off() -> None:
    os.environ.update(ENVIRONMENT)
