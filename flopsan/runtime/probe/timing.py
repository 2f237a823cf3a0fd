"""The task behind the gate's timing: run steps when told to, or a fixed number of them."""

from __future__ import annotations

import json
import os
import time

from .task import Process, Task
from .tensors import synchronize


class Timing(Task):
    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._left = 0
        self._began_ns = 0

    def step_ended(self, step: int, duration_ns: int) -> bool:
        if self.plan.get("whole") or step < self.plan["first"] - 1:
            return False
        self._left -= 1
        if self._left > 0:
            return False
        synchronize()
        elapsed_ns = time.perf_counter_ns() - self._began_ns if self._began_ns else 0
        if elapsed_ns:
            self.journal.write("turn", duration_ns=elapsed_ns)
        if self.plan["turns"]:
            self._left = self._await_turn(elapsed_ns)
        else:
            self._left = 0 if elapsed_ns else self.plan["steps"]
        self._began_ns = time.perf_counter_ns()
        return self._left == 0

    def _await_turn(self, elapsed_ns: int) -> int:
        """Report the turn that has ended, and wait to hear how many steps the next one has."""
        with open(os.path.join(self.plan["records"], "turn.out"), "w") as out:
            out.write(json.dumps(elapsed_ns) + "\n")
        with open(os.path.join(self.plan["records"], "turn.in")) as orders:
            return int(orders.readline())
