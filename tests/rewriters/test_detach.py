import pytest

TRAIN = """\
def train(model, loader):
    total, losses = 0, []
    for x in loader:
        loss = model(x).mean()
        loss.backward()
        {}
    return total, losses
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("total += loss", "total += loss.detach()"),
        ("total = total + loss * len(x)", "total = total + (loss * len(x)).detach()"),
        ("losses.append(loss)", "losses.append(loss.detach())"),
    ],
)
def test_a_loss_that_is_only_reported_is_detached(rewrite, old, new):
    assert rewrite("detach", TRAIN.format(old), [6]).after.decode() == TRAIN.format(new)
    assert not rewrite("detach", TRAIN.format(new), [6]).changes


@pytest.mark.parametrize(
    "rest",
    [
        "; (total / 2).backward()",
        "; other = total; grad(other, x)",
        "\n    return total\ntrain(a, b).backward()",
    ],
)
def test_a_sum_that_a_gradient_goes_through_is_declined(rewrite, rest):
    code = TRAIN.removesuffix("    return total, losses\n").format(f"total += loss{rest}")
    assert "A gradient may be taken" in rewrite("detach", code, [6]).declined[0].reason


def test_a_sum_for_an_unseen_caller_is_declined(rewrite):
    code = TRAIN.format("total += loss").replace("loss.backward()", "pass")
    assert "Whoever calls" in rewrite("detach", code, [6]).declined[0].reason


def test_what_may_be_a_number_is_declined(rewrite):
    assert "is a tensor" in rewrite("detach", TRAIN.format("total += len(x)"), [6]).declined[0].reason
