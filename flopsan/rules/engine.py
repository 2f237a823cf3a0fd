"""Runs the rules, charges each slice of time to one finding at most, and ranks the findings by cost."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flopsan import units
from flopsan.analyzer.groups import positions, totals
from flopsan.analyzer.phases import BACKWARD_NODE, NOT_THE_JOBS
from flopsan.analyzer.profile import Place, Profile
from flopsan.analyzer.slices import LOST
from flopsan.rules.rule import Claim, Rule
from flopsan.runtime.table import NONE, Float64, Ids

MOST_RELATED = 5
MOST_UNEXPLAINED = 10
SPREAD_SHARE = 0.05  # no single claim of this size goes unreported


@dataclass(frozen=True)
class Related:
    file: str
    line: int


@dataclass(frozen=True)
class Finding:
    id: str
    rule: str
    file: str | None
    line: int | None
    end_line: int | None
    symbol: str | None
    confidence: str
    ranks: tuple[int, ...]
    count: int | None
    size_bytes: int | None
    related: tuple[Related, ...]
    evidence: str
    cost_ns: int
    share: float
    message: str
    rewrite: str | None
    source: str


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
class Diagnosis:
    findings: tuple[Finding, ...]
    cleared: tuple[Cleared, ...]
    unexplained: tuple[Unexplained, ...]


def diagnose(profile: Profile, rules: Sequence[Rule]) -> Diagnosis:
    """`rules` come in order of precedence: where two claim the same time, the earlier has it."""
    total_ns = max(1, profile.total_ns)
    unclaimed = np.where(profile.slices.phase.isin(NOT_THE_JOBS), 0.0, profile.slices.cost_ns)
    unreported = unclaimed.copy()
    findings: list[Finding] = []
    cleared: list[Cleared] = []
    for rule in rules:
        if rule.needs_gpu and not profile.on_gpu:
            continue
        seen_ns, twins, excuse = 0.0, Counter[str](), None
        for claim in sorted(rule.find(profile), key=_position):
            granted = unclaimed[claim.slices] * claim.shares
            unclaimed[claim.slices] -= granted
            cost_ns = float(granted.sum())
            seen_ns, excuse = seen_ns + cost_ns, excuse or claim.excuse
            if cost_ns >= claim.smallest_share * total_ns:
                unreported[claim.slices] -= granted
                findings.append(_finding(profile, rule, claim, granted, twins))
        if not twins and profile.has(*rule.sure_with):
            if seen_ns >= SPREAD_SHARE * total_ns:
                excuse = f"{units.percent(seen_ns / total_ns)}, spread over many lines"
            cleared.append(Cleared(rule.name, rule.subject, seen_ns / total_ns, excuse))
    findings.sort(key=lambda finding: -finding.cost_ns)
    return Diagnosis(tuple(findings), tuple(cleared), _unexplained(profile, unreported))


def merge_diagnoses(ranks: Sequence[Diagnosis], wall_ns: int) -> Diagnosis:
    """One finding for all the ranks that have it. It costs the mean over every rank, so shares add up."""
    alike: dict[str, list[Finding]] = defaultdict(list)
    cleared: dict[str, list[Cleared]] = defaultdict(list)
    rest: Counter[Unexplained] = Counter()
    for rank in ranks:
        for finding in rank.findings:
            alike[finding.id].append(finding)
        for each in rank.cleared:
            cleared[each.rule].append(each)
        rest.update({replace(each, cost_ns=0, share=0.0): each.cost_ns for each in rank.unexplained})

    def mean(values: list[int | None]) -> int | None:
        return None if None in values else sum(filter(None, values)) // len(values)

    findings = [
        replace(
            max(own, key=lambda each: each.cost_ns),
            ranks=tuple(rank for each in own for rank in each.ranks),
            count=mean([each.count for each in own]),
            size_bytes=mean([each.size_bytes for each in own]),
            cost_ns=(cost_ns := sum(each.cost_ns for each in own) // len(ranks)),
            share=cost_ns / wall_ns,
        )
        for own in alike.values()
    ]
    return Diagnosis(
        tuple(sorted(findings, key=lambda finding: -finding.cost_ns)),
        tuple(max(own, key=lambda each: each.share) for own in cleared.values() if len(own) == len(ranks)),
        tuple(
            replace(each, cost_ns=ns // len(ranks), share=ns / len(ranks) / wall_ns)
            for each, ns in rest.most_common(MOST_UNEXPLAINED)
        ),
    )


def _position(claim: Claim) -> tuple[str, int]:
    return (claim.place.file, claim.place.line) if claim.place else ("", 0)


def _finding(profile: Profile, rule: Rule, claim: Claim, costs: Float64, twins: Counter[str]) -> Finding:
    place, text, message, cost_ns = claim.place, profile.text(claim.place), claim.message, int(costs.sum())
    symbol = profile.symbol(place) if place else None
    # No line number goes into the id, so that it survives edits above the finding.
    identity = repr((rule.name, place and place.file, symbol, text.partition("\n")[0].split()))
    if place is None:
        name, inside_ns = next(iter(profile.ranges(profile.slices.event[claim.slices]).totals(costs).items()))
        if name and name not in message and inside_ns > cost_ns / 3:
            symbol = name
            message += f" {units.percent(min(1.0, inside_ns / cost_ns))} of it is inside the range {name}."
    twins[identity] += 1
    others = (each for each in claim.related if each and not _overlaps(each, place))
    return Finding(
        id=hashlib.sha256(f"{identity}{twins[identity]}".encode()).hexdigest()[:12],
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
