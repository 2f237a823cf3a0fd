"""Runs the rules, charges each slice of time to one finding at most, and ranks the findings by cost."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd

from flopsan import units
from flopsan.analyzer.profile import Place, Profile
from flopsan.rules.rule import Claim, Rule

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
    """Time at a statement that no finding is charged with."""

    file: str | None
    line: int | None
    symbol: str | None
    source: str
    cost_ns: int
    share: float


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    cleared: tuple[Cleared, ...]
    unexplained: tuple[Unexplained, ...]


def diagnose(profile: Profile, graph: nx.DiGraph, rules: Sequence[Rule]) -> Diagnosis:
    """`rules` come in order of precedence: where two claim the same time, the earlier has it."""
    costs = profile.slices["cost_ns"].to_numpy()
    total_ns = max(1, profile.total_ns)
    unclaimed = np.ones(len(costs))
    unreported = np.ones(len(costs))
    findings: list[Finding] = []
    cleared: list[Cleared] = []
    for rule in rules:
        if rule.needs_gpu and not profile.on_gpu:
            continue
        seen_ns, twins, excuse = 0.0, Counter[str](), None
        for claim in sorted(rule.find(profile, graph), key=_position):
            granted = np.minimum(claim.slices.astype(float), unclaimed)
            unclaimed -= granted
            cost_ns = float(granted @ costs)
            seen_ns, excuse = seen_ns + cost_ns, excuse or claim.excuse
            if cost_ns >= claim.smallest_share * total_ns:
                unreported -= granted
                findings.append(_finding(profile, rule, claim, int(cost_ns), twins))
        if not twins:
            if seen_ns >= SPREAD_SHARE * total_ns:
                excuse = f"{units.percent(seen_ns / total_ns)}, spread over many lines"
            cleared.append(Cleared(rule.name, rule.subject, seen_ns / total_ns, excuse))
    findings.sort(key=lambda finding: -finding.cost_ns)
    return Diagnosis(tuple(findings), tuple(cleared), _unexplained(profile, unreported * costs))


def _position(claim: Claim) -> tuple[str, int]:
    return (claim.place.file, claim.place.line) if claim.place else ("", 0)


def _finding(profile: Profile, rule: Rule, claim: Claim, cost_ns: int, twins: Counter[str]) -> Finding:
    place, text = claim.place, profile.text(claim.place)
    symbol = profile.source(place.file).symbol(place.line) if place else None
    # No line number goes into the id, so that it survives edits above the finding.
    identity = repr((rule.name, place and place.file, symbol, text.partition("\n")[0].split()))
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
        ranks=(max(0, int(profile.timed["rank"].iloc[0])),),
        count=claim.count,
        size_bytes=claim.size_bytes,
        related=tuple(dict.fromkeys(Related(each.file, each.line) for each in others))[:MOST_RELATED],
        evidence="measured",
        cost_ns=cost_ns,
        share=cost_ns / profile.total_ns,
        message=claim.message,
        rewrite=claim.rewrite if place else None,
        source=text,
    )


def _overlaps(other: Place, place: Place | None) -> bool:
    return place is not None and other.file == place.file and place.line <= other.line <= place.end_line


def _unexplained(profile: Profile, costs: np.ndarray) -> tuple[Unexplained, ...]:
    by_stack = pd.Series(costs).groupby(profile.slices["stack"]).sum()
    by_place = Counter(
        {place: int(by_stack[own].sum()) for place, own in profile.by_place(by_stack.index).items()}
    )
    lines = []
    for place, cost_ns in (+by_place).most_common(MOST_UNEXPLAINED):
        share = cost_ns / profile.total_ns
        if place:
            symbol, text = profile.source(place.file).symbol(place.line), profile.text(place)
            lines.append(Unexplained(place.file, place.line, symbol, " ".join(text.split()), cost_ns, share))
        else:
            lines.append(Unexplained(None, None, None, "", cost_ns, share))
    return tuple(lines)
