"""Loads the probe into every Python process of a job, then the user's own sitecustomize."""

import importlib
import os
import sys


def _is_real(plan_path: str) -> bool:
    try:
        import json

        with open(plan_path, encoding="utf-8") as file:
            return bool(json.load(file).get("task") == "watch")
    except Exception:
        return False


def _load() -> None:
    stage = os.path.dirname(os.path.abspath(__file__))
    plan = os.environ.get("FLOPSAN_PROBE")
    try:
        if plan:
            importlib.import_module("_flopsan_probe.attach").attach(plan)
    except Exception as error:
        print(f"flopsan: the probe cannot load in {sys.executable}: {error!r}", file=sys.stderr, flush=True)
        # Carrying on would leave the job's writes unredirected. Those of a real run are meant to be.
        if not _is_real(str(plan)):
            os._exit(1)

    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != stage]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _load()
