"""The gate's second question: is the edited job faster?

Fresh processes differ too much to tell, so two live ones take turns over the same steps, and the one
that waits is frozen. Where both cannot be live, whole launches alternate instead.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from flopsan.agent.bench import Bench, Usage, usage_of
from flopsan.agent.speedup import Pair, Speedup, from_launches, from_turns
from flopsan.errors import JobError
from flopsan.runtime.launch import POLL_S, Edits, Launch

TURN_NS = 100_000_000  # long enough that waking up, and a GPU's sync, are lost in it
TURNS = 24
FEWEST_TURNS = 4
MOST_TURNS = 96
UNCLEAR_ROUND_NS = 8_000_000_000
ROUND_NS = 40_000_000_000  # for one side; a job with slow steps takes fewer turns
MOST_ROUNDS = 3
SLOW_START_NS = 10_000_000_000
# Once the gain is surely below this, more rounds could not make it worth a patch.
WORTH_A_PATCH = 1.03


@dataclass(frozen=True)
class Timing:
    speedup: Speedup
    before: Usage
    after: Usage

    @property
    def break_even_steps(self) -> int | None:
        """How many steps repay the start-up that the edit adds. None if they are not surely faster."""
        if self.speedup.low <= 1:
            return None
        saved_ns = self.before.duration_ns / self.before.steps * (1 - 1 / self.speedup.ratio)
        return math.ceil(max(0, self.after.startup_ns - self.before.startup_ns) / saved_ns)


def _takes_turns(bench: Bench) -> bool:
    return bool(bench.signal and bench.fits_twice and bench.ranks == 1)


def forecast(bench: Bench) -> tuple[int, int]:
    """The launches and the nanoseconds of one round."""
    if _takes_turns(bench):
        return 2, 2 * (bench.startup_ns + math.prod(_lengths(bench)) * bench.step_ns)
    count = 3 if bench.survey else 4
    return count, count * (bench.startup_ns + _launch_steps(bench) * bench.step_ns)


def measure(bench: Bench, before: Edits, after: Edits, doing: str) -> Timing:
    if _takes_turns(bench):
        # A job may not bear a twin: it takes a port, a lock or all of the memory.
        with contextlib.suppress(JobError):
            if timing := _by_turns(bench, (before, after), doing):
                return timing
    return _by_launches(bench, (before, after), doing)


def _is_clear(speedup: Speedup) -> bool:
    return speedup.low > WORTH_A_PATCH or speedup.high < WORTH_A_PATCH


def _round_is_over(turns: list[Pair], planned: int, spiky: bool) -> bool:
    """Turns are cheap beside launches, so a round goes on while it is unclear, and ends early when plain."""
    if len(turns) < (planned if spiky else min(planned, TURNS // 2)) or len(turns) % 2:
        return False
    speedup = from_turns([turns])
    if len(turns) < planned:
        return speedup.low > speedup.high / speedup.low
    spent_ns = max(map(sum, zip(*turns, strict=True)))
    return _is_clear(speedup) or len(turns) >= MOST_TURNS or spent_ns > UNCLEAR_ROUND_NS


def _lengths(bench: Bench) -> tuple[int, int]:
    """The steps in a turn, whole periods where there is one, and the turns in a round."""
    known = bench.last_step - bench.first_step + 1
    size = max(1, min(math.ceil(TURN_NS / bench.step_ns), known // (2 * FEWEST_TURNS)))
    if bench.period_steps * FEWEST_TURNS <= known:
        size = math.ceil(size / bench.period_steps) * bench.period_steps
    wanted = known // size if bench.spiky else min(TURNS, ROUND_NS // (size * bench.step_ns))
    return size, max(FEWEST_TURNS, wanted)


def _by_turns(bench: Bench, edits: tuple[Edits, Edits], doing: str) -> Timing | None:
    size, count = _lengths(bench)
    rounds: list[list[Pair]] = []
    while True:
        turns: list[Pair] = []
        with _Player.of(bench, edits[0]) as first, _Player.of(bench, edits[1]) as second:
            bench.progress(f"{doing}: starting both")
            players = (first, second)
            alive = [player.take_turn(None) is not None for player in players]
            while all(alive) and not _round_is_over(turns, count, bench.spiky):
                bench.progress(f"{doing}: round {len(rounds) + 1}, turn {len(turns) + 1}")
                order = players if len(turns) % 2 else players[::-1]
                taken = {player: player.take_turn(size) for player in order}
                alive = [each is not None for each in taken.values()]
                if all(alive):
                    turns.append((taken[first] or 1, taken[second] or 1))
            usages = [player.finish() for player in players]
        if len(turns) < FEWEST_TURNS:
            return None
        rounds.append(turns)
        speedup = from_turns(rounds)
        if _is_clear(speedup) or len(rounds) == MOST_ROUNDS:
            return Timing(speedup, *usages)


def _launch_steps(bench: Bench) -> int:
    known = bench.last_step - bench.first_step + 1
    return known if bench.survey else min(math.prod(_lengths(bench)), known)


def _by_launches(bench: Bench, edits: tuple[Edits, Edits], doing: str) -> Timing:
    steps, usages = _launch_steps(bench), (list[Usage](), list[Usage]())
    spare = [bench.survey] if bench.survey and not edits[0] else []
    while True:
        for side in (0, 1, 1, 0):  # so that a drift of the machine falls on both alike
            if side == 0 and spare:
                usages[side].append(spare.pop())
                continue
            with bench.launch({"task": "time", "turns": False, "steps": steps}, edits[side]) as launch:
                journal = launch.wait(bench.progress, f"{doing}: launch {sum(map(len, usages)) + 1}")
            if not journal.all("turn" if bench.signal else "end"):
                raise JobError(
                    f"The job ended before step {bench.first_step + steps}, which it reached before."
                )
            usages[side].append(usage_of(launch, journal))
        speedup = from_launches([(a.duration_ns, b.duration_ns) for a, b in zip(*usages, strict=True)])
        # Only a job that starts quickly can afford more than one block.
        if _is_clear(speedup) or len(usages[0]) == 2 * MOST_ROUNDS or bench.startup_ns > SLOW_START_NS:
            return Timing(speedup, *map(_overall, usages))


def _overall(usages: list[Usage]) -> Usage:
    durations, steps, startups, *memories = zip(*map(astuple, usages), strict=True)
    return Usage(sum(durations), sum(steps), min(startups), *map(max, memories))


class _Player:
    """A live job that runs steps when told to, through two named pipes."""

    def __init__(self, launch: Launch, orders: int, reports: int) -> None:
        self._launch, self._orders, self._reports = launch, orders, reports

    @classmethod
    @contextlib.contextmanager
    def of(cls, bench: Bench, edits: Edits) -> Iterator[_Player]:
        launch = bench.launch({"task": "time", "turns": True}, edits)
        with contextlib.ExitStack() as stack:
            pipes = []
            for name in ("turn.in", "turn.out"):
                os.mkfifo(launch.records / name)
                # Open at both ends, so that the job never blocks in opening its own.
                pipes.append(os.open(launch.records / name, os.O_RDWR))
                stack.callback(os.close, pipes[-1])
            yield cls(stack.enter_context(launch), *pipes)

    def take_turn(self, steps: int | None) -> int | None:
        """Run `steps`, or with None the warm-up. Returns their time, or None if the job ended first."""
        self._launch.resume()
        if steps is not None:
            os.write(self._orders, b"%d\n" % steps)
        while not select.select([self._reports], [], [], 5 * POLL_S)[0]:
            if self._launch.is_over(0):
                return None
        self._launch.pause()
        return int(os.read(self._reports, 64))

    def finish(self) -> Usage:
        self._launch.resume()
        os.write(self._orders, b"0\n")
        return usage_of(self._launch, self._launch.wait())
