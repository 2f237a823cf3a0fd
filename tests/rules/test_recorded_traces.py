"""The GPU side of the join, the costs and the rules, on traces that other people recorded."""

import json

import pytest

from flopsan.analyzer.graph import build_graph
from flopsan.analyzer.summary import summarize


@pytest.mark.parametrize(
    "name",
    [
        *(
            "a100_alexnet",
            "a100_nccl_training",
            "b200_eager",
            "h100_bert_small",
            "h100_qwen_chat",
            "mi210_gpu_only",
        ),
        *(
            "mi300_compiled_triton",
            "mi300_resnet_training",
            "rocm_vllm_graph_launch",
            "v100_epoch_nanoseconds",
        ),
    ],
)
def test_device_totals_are_right_and_no_finding_is_made_up(recorded, traces, name):
    profile, diagnosis = recorded(name)
    (expected,) = json.loads((traces / "expected.json").read_text())[f"kineto/{name}.json.gz"]
    (device,) = summarize(profile).devices
    for key in ("device", "span_ns", "busy_ns", "idle_ns"):
        assert getattr(device, key) == pytest.approx(expected[key], rel=1e-3, abs=10 * (key != "device"))
    assert profile.slices["cost_ns"].sum() == pytest.approx(profile.total_ns)
    assert diagnosis.findings == ()


def test_a_loader_with_no_workers_comes_first_and_with_four_is_cleared(recorded):
    first = recorded("v100_resnet50_workers0")[1].findings[0]
    assert (first.rule, first.share) == ("input-bound", pytest.approx(69 / 175, rel=0.2))
    cleared = {each.rule: each.share for each in recorded("v100_resnet50_workers4")[1].cleared}
    assert cleared["input-bound"] < 0.02


def test_preprocessing_comes_first_and_hidden_syncs_cost_nothing(recorded):
    assert [each.rule for each in recorded("h100_owlv2_pipeline")[1].findings] == [
        "input-bound",
        "manual-attention",
    ]


def test_a_small_upload_is_cleared_and_shows_in_the_schedule(recorded):
    profile, diagnosis = recorded("h100_timesformer")
    assert 0 < next(each.share for each in diagnosis.cleared if each.rule == "host-device-copy") < 0.02
    graph = build_graph(profile, "job")
    moves = [graph.nodes[key] for key in graph.graph["schedule"]]
    assert [move["size_bytes"] for move in moves if move["kind"] == "copy"] == [38_535_168, 800]
    assert "sync" in {move["kind"] for move in moves}


def test_kernels_reach_their_forward_op_across_the_backward_thread(recorded):
    events = recorded("mi300_resnet_training")[0].events
    ops = events["name"].to_numpy()
    kernels = events[(events["kind"] == "kernel") & (events["op"] >= 0)]
    backward = kernels[ops[kernels["op"]] == "autograd::engine::evaluate_function: ConvolutionBackward0"]
    matched = backward[backward["forward_op"] >= 0]
    assert len(matched) > len(backward) / 2
    assert all("conv" in name for name in ops[matched["forward_op"]])
    assert set(backward["phase"]) == {"backward"}
