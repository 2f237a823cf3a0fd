"""DDP on the CPU, where the backward pass waits for gloo's threads."""

import pytest


@pytest.mark.parametrize(("micro_batches", "shares"), [(1, []), (4, [pytest.approx(0.45, abs=0.02)])])
def test_only_reductions_that_no_update_follows_are_a_finding(synthetic, micro_batches, shares):
    step_us = 10_000 * micro_batches
    for step in range(4):
        synthetic.step(step, "profiled", step_us, step * step_us)
        for start in range(step * step_us, (step + 1) * step_us, 10_000):
            synthetic.line(1, start, 3_000, "forward")
            synthetic.event("annotation", "DistributedDataParallel.forward", start, 3_000)
            synthetic.line(2, start + 3_000, 6_000, "backward")
            synthetic.event("op", "c10d::allreduce_", start + 3_000, 100)
            synthetic.events.append(
                ("annotation", "gloo:all_reduce", (start + 3_050) * 1000, 5_900_000, 2, -1, -1, -1, -1, "")
            )
        synthetic.event("annotation", "Optimizer.step#SGD.step", (step + 1) * step_us - 900, 10)
    found = [each for each in synthetic.diagnose().findings if each.rule == "exposed-communication"]
    assert [each.share for each in found] == shares
    assert all((each.line, each.rewrite) == (2, "no-sync") for each in found)
