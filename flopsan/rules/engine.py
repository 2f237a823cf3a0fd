"""Runs the rules, charges each slice of time to one finding at most, and ranks the findings by cost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flopsan import units
from flopsan.analyzer.groups import positions, totals
from flopsan.analyzer.modelled import LEAST_NS
from flopsan.analyzer.phases import BACKWARD_NODE, NOT_THE_JOBS
from flopsan.analyzer.profile import Place, Profile
from flopsan.analyzer.slices import LOST
from flopsan.rules.claims import Claims
from flopsan.rules.finding import MOST_RELATED, Finding, Related, finding_id
from flopsan.rules.rule import CONFIDENCES, Claim, Rule
from flopsan.rules.spans import spans_of
from flopsan.runtime.table import NONE, Float64, Ids

MOST_UNEXPLAINED = 10
MINOR_SHARE = 0.005
SPREAD_SHARE = 0.05  # no single claim of this size goes unreported


@dataclass(frozen=True)
class Cleared:
    """A rule that found nothing worth an edit, and all the time that it did see."""

    rule: str
    subject: str
    share: float
    note: str | None


@dataclass(frozen=True)
class Unexplained:
    """Time at a statement that is no finding's. With no statement, `symbol` is an op or a range."""

    file: str | None
    line: int | None
    symbol: str | None
    source: str
    gpu_idle: bool
    cost_ns: int
    share: float


@dataclass(frozen=True)
class Judged:
    """What a run made of a suspicion."""

    id: str
    rule: str
    file: str | None
    line: int | None
    verdict: str  # "confirmed", "cleared" or "unmeasured"


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    cleared: tuple[Cleared, ...]
    unexplained: tuple[Unexplained, ...]
    judged: tuple[Judged, ...]
    warnings: tuple[str, ...]
    notes: Mapping[str, Any]  # by rule, for comparing ranks
    minor: tuple[Finding, ...] = ()  # too small or unsure for a report, but with a rewrite to try
    unreported_ns: Mapping[str, float] = field(default_factory=dict)  # by rule: claimed, and in no finding
    spans: Mapping[str, list[int]] = field(default_factory=dict)  # by finding: when its time was spent


def diagnose(profile: Profile, rules: Sequence[Rule], suspects: Sequence[Finding] = ()) -> Diagnosis:
    """`rules` come in order of precedence: where two claim the same time, the earlier has it.

    `suspects` are their findings in the source, of any confidence.
    """
    total_ns = max(1, profile.total_ns)
    unclaimed = np.where(profile.slices.phase.isin(NOT_THE_JOBS), 0.0, profile.slices.cost_ns)
    unreported = unclaimed.copy()
    findings: list[Finding] = []
    cleared: list[Cleared] = []
    judged: list[Judged] = []
    minor: list[Finding] = []
    unreported_ns, spans = dict[str, float](), dict[str, list[int]]()
    claims = Claims(profile, rules, suspects)
    for rule in rules:
        seen_ns, twins, excuse, own, guesses = 0.0, Counter[str](), None, [], []
        is_excused = False
        for claim in sorted(claims.of(rule), key=_position):
            granted = unclaimed[claim.slices] * claim.shares
            if claim.is_guess:
                if granted.sum() >= _least_ns(profile, claim):
                    guesses.append(_finding(profile, rule, claim, granted, twins.copy()))
                continue
            unclaimed[claim.slices] -= granted
            cost_ns = float(granted.sum())
            seen_ns, excuse = seen_ns + cost_ns, excuse or claim.excuse
            is_excused = is_excused or bool(claim.excuse and cost_ns >= SPREAD_SHARE * total_ns)
            if cost_ns > 0 and cost_ns >= _least_ns(profile, claim):
                unreported[claim.slices] -= granted
                own.append(_finding(profile, rule, claim, granted, twins))
                spans[own[-1].id] = spans_of(profile.slices, claim.slices[granted > 0])
            elif claim.rewrite and cost_ns >= MINOR_SHARE * total_ns:
                minor.append(_finding(profile, rule, claim, granted, twins.copy()))
        minor += guesses
        unreported_ns[rule.name] = seen_ns - sum(each.cost_ns or 0 for each in own)
        if not own and not guesses and claims.can_clear(rule):
            if seen_ns >= SPREAD_SHARE * total_ns and not is_excused:
                excuse = f"{units.percent(seen_ns / total_ns)}, spread over many lines"
            cleared.append(Cleared(rule.name, rule.subject or rule.name, seen_ns / total_ns, excuse))
        findings += own
        for suspect in suspects:
            if suspect.rule == rule.name and (
                verdict := _verdict(profile, suspect, own, claims.can_clear(rule))
            ):
                judged.append(Judged(suspect.id, rule.name, suspect.file, suspect.line, verdict))
                findings += [replace(suspect, ranks=(profile.recording.rank,))] * (verdict == "unmeasured")
    notes = claims.notes()
    diagnosis = Diagnosis(
        ranked(findings),
        tuple(cleared),
        _unexplained(profile, unreported),
        tuple(judged),
        tuple(claims.warnings),
        notes,
        ranked(minor),
        unreported_ns,
        {} if profile.modelled else spans,
    )
    return _as_modelled(diagnosis) if profile.modelled else diagnosis


def _least_ns(profile: Profile, claim: Claim) -> float:
    """The virtual GPU knows no step's time to take a share of, so there every claim has one threshold."""
    if profile.modelled and 0 < claim.smallest_share < 1:
        return LEAST_NS * len(profile.timed)
    return claim.smallest_share * max(1, profile.total_ns)


def _as_modelled(diagnosis: Diagnosis) -> Diagnosis:
    """The cost model has put the findings in order, and nothing else of it is shown."""
    findings = tuple(
        each if each.cost_ns is None else replace(each, evidence="modelled", cost_ns=None, share=None)
        for each in diagnosis.findings
    )
    modelled = [each for each in findings if each.evidence == "modelled"]
    # One rule's finding may hold what another suspected: a blocking copy is a sync too.
    judged = tuple(
        replace(one, verdict="confirmed")
        if one.verdict == "cleared" and any(each.covers(one.file, one.line, one.line) for each in modelled)
        else one
        for one in diagnosis.judged
    )
    return replace(diagnosis, findings=findings, cleared=(), unexplained=(), judged=judged, minor=())


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The costliest first, and then those that were not measured, the surest first."""
    return tuple(
        sorted(findings, key=lambda each: (-(each.cost_ns or 0), -CONFIDENCES.index(each.confidence)))
    )


def _verdict(profile: Profile, suspect: Finding, measured: Sequence[Finding], can_clear: bool) -> str | None:
    """None for one that is not worth a word: it was unsure to begin with, or is no part of this job."""
    for each in measured:
        places = [
            (each.file, each.line, each.end_line),
            *((one.file, one.line, one.line) for one in each.related),
        ]
        if any(suspect.covers(*place) for place in places):
            return "confirmed"
    if suspect.confidence == "low":
        return None
    if can_clear:
        return "cleared"
    ran = any(
        suspect.covers(file, line, line) for file, line in profile.recording.stacks.rows("file", "line")
    )
    return "unmeasured" if ran else None


def _position(claim: Claim) -> tuple[bool, str, int]:
    """One that is never reported takes only what the others leave."""
    return math.isinf(claim.smallest_share), *(
        (claim.place.file, claim.place.line) if claim.place else ("", 0)
    )


def _finding(profile: Profile, rule: Rule, claim: Claim, costs: Float64, twins: Counter[str]) -> Finding:
    place, text, message, cost_ns = claim.place, profile.text(claim.place), claim.message, int(costs.sum())
    symbol = profile.symbol(place) if place else None
    identity = finding_id(rule.name, place.file if place else None, symbol, text, twins)
    if place is None:
        name, inside_ns = next(iter(profile.ranges(profile.slices.event[claim.slices]).totals(costs).items()))
        if name and name not in message and inside_ns > cost_ns / 3:
            symbol = name
            message += f" {units.percent(min(1.0, inside_ns / cost_ns))} of it is inside the range {name}."
    others = (each for each in claim.related if each and not _overlaps(each, place))
    return Finding(
        id=identity,
        rule=rule.name,
        file=place.file if place else None,
        line=place.line if place else None,
        end_line=place.end_line if place else None,
        symbol=symbol,
        confidence=claim.confidence,
        ranks=(profile.recording.rank,),
        count=claim.count,
        size_bytes=claim.size_bytes,
        related=tuple(dict.fromkeys(Related(each.file, each.line) for each in others))[:MOST_RELATED],
        evidence="measured",
        cost_ns=cost_ns,
        share=cost_ns / profile.total_ns,
        message=message,
        rewrite=claim.rewrite if place else None,
        source=text,
    )


def _overlaps(other: Place, place: Place | None) -> bool:
    return place is not None and other.file == place.file and place.line <= other.line <= place.end_line


def _unexplained(profile: Profile, costs: Float64) -> tuple[Unexplained, ...]:
    slices, rest = profile.slices, Counter[tuple[Place | None, str | None, bool]]()
    for idle in (False, True):
        rows = positions((slices.state == "idle") == idle)
        by_stack = totals(slices.stack[rows], costs[rows])
        for place, own in profile.by_place(by_stack).items():
            if place:
                rest[place, profile.symbol(place), idle] = int(sum(map(by_stack.__getitem__, own)))
        for name, cost_ns in _by_name(profile, rows[slices.stack[rows] == NONE], costs).items():
            rest[None, name or None, idle] = int(cost_ns)
    return tuple(
        Unexplained(
            place.file if place else None,
            place.line if place else None,
            symbol,
            " ".join(profile.text(place).split()),
            idle,
            cost_ns,
            cost_ns / profile.total_ns,
        )
        for (place, symbol, idle), cost_ns in (+rest).most_common(MOST_UNEXPLAINED)
    )


def _by_name(profile: Profile, rows: Ids, costs: Float64) -> dict[str, float]:
    """Time with no line goes by its op, or else by the host's range or the kernel's kind."""
    events, slices = profile.events, profile.slices
    names = profile.ranges(slices.event[rows])
    names = names.replaced(~slices.state[rows].isin(LOST), events.category.pick(slices.event[rows]))
    ops = events.name.pick(slices.op[rows]).map(lambda name: name.removeprefix(BACKWARD_NODE))
    # The gaps between a range's many ops are one cost.
    by_op = (slices.op[rows] != NONE) & ((slices.state[rows] != "idle") | (names == ""))
    return names.replaced(by_op, ops).totals(costs[rows])
