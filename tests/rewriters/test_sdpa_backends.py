import pytest
import torch

from .model_jobs import measured, reasons, run

ATTEND = """\
import torch.nn.functional as F


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)
"""
CHOOSING = (
    "from torch.nn.attention import SDPBackend as B, sdpa_kernel\nwith sdpa_kernel({}):\n    model(x)\n"
)
LIBRARY = "import torch\n\nfor batch in loader:\n    loss = model(**batch).loss\n    loss.backward()\n"


def test_the_attention_call_runs_without_cudnn(rewrite):
    after = rewrite("sdpa-backends", ATTEND).after.decode()
    assert "    with sdpa_kernel(SDPA_BACKENDS):\n        return F.scaled" in after
    assert "CUDNN" not in after
    for shape in [(1, 2, 3, 4), (5, 8)]:
        q = torch.randn(shape)
        assert torch.equal(run(after)["attend"](q), run(ATTEND)["attend"](q))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[B.MATH, B.CUDNN_ATTENTION]", "[B.MATH]"),
        ("B.CUDNN_ATTENTION", "[B.FLASH_ATTENTION, B.EFFICIENT_ATTENTION, B.MATH]"),
        ("[B.CUDNN_ATTENTION, B.FLASH_ATTENTION]", "[B.FLASH_ATTENTION, B.EFFICIENT_ATTENTION, B.MATH]"),
    ],
)
def test_cudnn_leaves_a_list_and_a_fallback_remains(rewrite, before, after):
    assert rewrite("sdpa-backends", CHOOSING.format(before)).after.decode() == CHOOSING.format(after)


def test_a_choice_without_cudnn_stays(rewrite):
    assert "already" in reasons(rewrite("sdpa-backends", CHOOSING.format("B.MATH"), [2]))


def test_a_call_into_a_library_is_wrapped_only_where_a_run_saw_attention(rewrite):
    after = rewrite("sdpa-backends", LIBRARY, [4], measured("job.py", 4, rewrite="sdpa-backends")).after
    assert b"    with sdpa_kernel(SDPA_BACKENDS):\n        loss = model(**batch).loss\n    loss.b" in after
    assert reasons(rewrite("sdpa-backends", LIBRARY, [4], measured("job.py", 4, rewrite="benchmark-off")))


def test_a_checkpointed_model_is_recomputed_with_the_same_back_end(rewrite):
    seen, others = measured("job.py", 4, rewrite="sdpa-backends"), {"m.py": "gradient_checkpointing_enable()"}
    after = rewrite("sdpa-backends", LIBRARY, [4], seen, others).after.decode()
    assert "\ntorch.backends.cuda.enable_cudnn_sdp(False)\n" in after and "sdpa_kernel" not in after
    assert rewrite("sdpa-backends", after, [7], seen, others).after.decode() == after
