from textwrap import indent

import pytest

torch = pytest.importorskip("torch")


def job(seed, *body, result="total"):
    return (
        f"import torch\n\ndef run(self, batches):\n    log = []\n    {seed}\n"
        "    for step, x in enumerate(batches):\n        loss = torch.mean(x)\n"
        + indent("\n".join(body), " " * 8)
        + f"\n{indent(result if 'return' in result else f'return {result}, log', '    ')}\n"
    )


def outcome(code, steps, dtype=torch.float32):
    names = {}
    exec(code, names)
    return names["run"](torch.nn.Module(), torch.ones(steps, 3, dtype=dtype, requires_grad=True))


SUMS = {
    "plain": job("total = 0.0", "total += loss.item()"),
    "weighted": job("total = 0.0", "total = total + loss.cpu().item() * x.size(0)"),
    "count": job("total = 0", "total += (x > 0).sum().item()"),
    "count made a rate": job("total = 0", "total += x.eq(1).sum().item()", result="total /= 8\nreturn total"),
    "average": job("total = 0.0", "total = 0.9 * total + 0.1 * float(loss)"),
    "log line": job(
        "total = 0.0",
        "total += loss.item()",
        "if step % 2 == 0:",
        "    log.append(total / 2)",
        "    total = 0.0",
    ),
    "variable": job(
        "total = 0.0", "value = loss.item()", "total += value", "if step % 2:", "    log.append(value)"
    ),
    "attribute": job("self.total = 0.0", "self.total += loss.item()", result="self.total"),
    "list": job("total = []", "total.append(loss.item())", "loss *= 2"),
    "list made a mean": job(
        "total = []", "total.append(loss.item())", result="total = sum(total) / 9\nreturn total"
    ),
    "list at the log line": job(
        "total = []", "total.append(loss.item() / 2)", "if step % 2:", "    log.append(total[-2:])"
    ),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("case", SUMS)
def test_every_reader_still_gets_the_same_python_number(rewrite, case):
    proposal = rewrite("sum-on-device", SUMS[case])
    assert proposal.changes, proposal.declined
    for steps in (0, 1, 5):
        old, new = outcome(proposal.before, steps), outcome(proposal.after, steps)
        torch.testing.assert_close(new, old, rtol=1e-6, atol=0)
        assert "tensor" not in repr(new)
        assert type(new) is type(old)


def test_the_sum_is_detached_and_read_where_it_is_used(rewrite):
    after = job("total = 0.0", "total += loss.detach().float()", result="float(total)")
    assert rewrite("sum-on-device", SUMS["plain"]).after.decode() == after


def test_sixteen_bit_values_are_summed_past_256(rewrite):
    assert outcome(rewrite("sum-on-device", SUMS["plain"]).after, 300, torch.bfloat16)[0] == 300


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (job("total = 0", "total += loss.item()", "if math.isnan(total): break"), "at every step"),
        (job("total = 0", "value = loss.item()", "assert value == value", "total += value"), "at every step"),
        (job("total = []", "total.append(loss.item())", "print(total[-1])"), "at every step"),
        (job("total = {}", "total['loss'] += loss.item()"), "in a container"),
        (job("total = load()", "total += loss.item()"), "other than a number"),
        (job("total = 0", "total += loss.item() * x"), "is a number"),
        (job("total = 0", "total += torch.sum(x).item()"), "a count or a fraction"),
        (job("total = []", "total.append(loss.item())", "if step: total = self.log"), "function's own"),
        (job("total = []; keep(total)", "total.append(loss.item())"), "handed on"),
    ],
)
def test_it_declines_where_a_reader_would_notice(rewrite, code, reason):
    proposal = rewrite("sum-on-device", code)
    assert not proposal.changes
    assert reason in proposal.declined[0].reason


@pytest.mark.parametrize("line", ["total += np.mean(x).item()", "total += loss[x > 0]"])
def test_arrays_and_masks_are_left_alone(rewrite, line):
    assert not rewrite("sum-on-device", "import numpy as np\n" + job("total = 0", line)).changes


def test_an_attribute_that_another_file_reads_is_declined(rewrite):
    proposal = rewrite("sum-on-device", SUMS["attribute"], others={"log.py": "print(trainer.total)"})
    assert "out of sight" in proposal.declined[0].reason
