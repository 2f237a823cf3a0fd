"""Sorting takes a twentieth of the step or more. We only ever need the top few."""

from flopsan.rules import Rule, Trace, claims_at


def find(profile):
    sorts = profile.named("aten::sort", "aten::argsort")
    yield from claims_at(profile, sorts, "Use topk in place of a whole sort.", smallest_share=0.05)


def step(job, sort_us):
    job.model()
    job.run("aten::sort", "radix_sort_kernel", sort_us)
    job.sync()


RULE = Rule(
    "slow-sort",
    find=find,
    invalid=[Trace(lambda job: step(job, 5000))],
    valid=[Trace(lambda job: step(job, 50))],
)
