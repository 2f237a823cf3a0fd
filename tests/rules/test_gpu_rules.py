"""Each rule on GPU evidence, on synthetic traces with the problem and without it."""

import pytest
import synthetic as published
from synthetic import CONVOLUTION, GEMM

from flopsan import api
from flopsan.rules import Simulator

MB = 1_000_000


@pytest.fixture
def findings(tmp_path):
    return lambda job: api.analyze(job.save(tmp_path / "trace.json"), cwd=tmp_path).findings


def steps(body, count=4, **machine):
    job = Simulator(**machine)
    for number in range(count):
        with job.step(number + 5), job.call("train.py(10): step"):
            body(job)
    job.sync()
    return job


def test_a_busy_gpu_has_no_findings(findings):
    assert findings(steps(Simulator.model)) == ()


def test_the_published_weight_round_trip_is_first(findings):
    first = findings(published.weight_round_trip(requests=2))[0]
    assert (first.rule, first.file, first.line) == ("weight-round-trip", "pipeline/offload.py", 12)
    assert first.share == pytest.approx(5.87 / 8.87, rel=0.01)
    assert first.size_bytes == pytest.approx(2 * 2 * 10.4e9, rel=0.01)
    assert ("pipeline/offload.py", 20) in [(each.file, each.line) for each in first.related]


def test_the_published_plan_rebuild_is_first(findings):
    first = findings(published.plan_rebuild())[0]
    assert (first.rule, first.file, first.count) == ("plan-rebuild", "model/decoder.py", 59)
    assert first.cost_ns / 382 == pytest.approx(59 * 998e6 / 382, rel=0.02)
    assert "444 ms" in first.message and "554 ms" in first.message


def test_weights_that_were_trained_in_between_make_no_round_trip(findings):
    def offloaded_training(job):
        sizes = [size * MB for size in (1, 2, 4, 6) * 5]
        for size in sizes:
            job.copy("HtoD", size, 10)
        job.model()
        with job.backward("AddmmBackward0"):
            job.run("aten::mm", GEMM, 1000)
        for size in sizes:
            job.copy("DtoH", size, 10)

    assert {each.rule for each in findings(steps(offloaded_training))} == {"host-device-copy"}


def test_frames_that_go_up_and_come_back_are_not_weights(findings):
    def video(job):
        for _ in range(16):
            job.copy("HtoD", 6 * MB, 10)
        job.model()
        for _ in range(16):
            job.copy("DtoH", 6 * MB, 10)

    assert {each.rule for each in findings(steps(video))} == {"host-device-copy"}


def read_loss(job):
    with job.call("train.py(30): log"):
        job.copy("DtoH", 4, 10, "Pinned", op="aten::item")


def test_a_sync_costs_the_idle_time_after_it_and_not_the_wait(findings):
    def step(job):
        job.model()
        read_loss(job)
        for _ in range(40):
            job.run("aten::add", "vectorized_elementwise_kernel", 5, host=100)

    (found,) = findings(steps(step, count=10))
    assert (found.rule, found.line, found.count) == ("host-sync", 30, 10)
    assert found.cost_ns / 10 == pytest.approx(4e6, rel=0.1)


def test_a_sync_after_which_the_queue_fills_at_once_is_no_finding(findings):
    assert findings(steps(lambda job: (job.model(), read_loss(job)))) == ()


def test_tiny_kernels_are_launch_bound(findings):
    (found,) = findings(steps(lambda job: job.model(layers=200, kernel_us=4)))
    assert (found.rule, found.file) == ("launch-bound", "net.py") and found.share > 0.7


@pytest.mark.parametrize(("hidden", "rules"), [(False, ["exposed-communication"]), (True, [])])
def test_a_collective_costs_what_no_kernel_hides(findings, hidden, rules):
    def step(job):
        job.model()
        with job.op("c10d::allreduce_"):
            job.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 10_000, stream=20 if hidden else 7)
        job.sync()

    assert [each.rule for each in findings(steps(step))] == rules


def test_attention_on_the_math_path_is_told_why(findings):
    def step(job):
        query = [8, 16, 2048, 36]
        with job.op("aten::_scaled_dot_product_attention_math", query, query, query, dtype="c10::Half"):
            job.run("aten::bmm", GEMM, 2000)
            job.run("aten::_softmax", "softmax_warp_forward", 6000)
            job.run("aten::bmm", GEMM, 2000)
        job.sync()

    (found,) = findings(steps(step))
    assert found.rule == "missing-fast-kernel" and "head of 36" in found.message
    assert found.share == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize(("gpu", "tf32"), [("NVIDIA A100-SXM4-40GB", True), ("Tesla V100-SXM2-16GB", False)])
def test_float32_products_get_the_advice_that_fits_the_gpu(findings, gpu, tf32):
    (found,) = findings(steps(lambda job: job.model("ampere_sgemm_128x64_tn"), gpu=gpu))
    assert found.rule == "slow-precision" and ("TF32" in found.message) == tf32


def test_layout_conversions_around_convolutions(findings):
    def step(job):
        for _ in range(10):
            with job.op("aten::cudnn_convolution", [64, 64, 56, 56], [64, 64, 3, 3]):
                job.kernel("void cudnn::ops::nchwToNhwcKernel<__half>", 200)
                job.kernel(CONVOLUTION, 600)
                job.kernel("void cudnn::ops::nhwcToNchwKernel<__half>", 200)
        job.sync()

    (found,) = findings(steps(step))
    assert (found.rule, found.count) == ("memory-format", 80)
    assert found.share == pytest.approx(0.4, abs=0.01)


def test_launches_that_block_are_a_debug_mode(findings):
    def step(job):
        for _ in range(30):
            with job.op("aten::linear"):
                job.host(40)
                job.kernel(GEMM, 100, wait=True)

    first = findings(steps(step))[0]
    assert first.rule == "debug-mode" and "CUDA_LAUNCH_BLOCKING" in first.message


def test_emptying_the_cache_costs_the_allocations_that_follow(findings):
    def step(job):
        with job.op("aten::empty"):
            job.runtime("cudaMalloc", 10_000)
        job.model()
        job.sync()
        with job.call("train.py(40): tidy"), job.call("torch/cuda/memory.py(200): empty_cache"):
            job.runtime("cudaFree", 10_000)

    first = findings(steps(step))[0]
    assert (first.rule, first.line) == ("collector-in-loop", 40)
    assert first.share == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("ops", "rules"),
    [
        (
            ["_foreach_lerp_", "_foreach_mul_", "_foreach_addcmul_", "_foreach_addcdiv_"],
            ["unfused-optimizer"],
        ),
        (["_fused_adamw_"], []),
    ],
)
def test_an_optimizer_that_makes_many_passes(findings, ops, rules):
    def step(job):
        job.model()
        with job.range("Optimizer.step#AdamW.step"):
            for op in ops:
                job.run(f"aten::{op}", "multi_tensor_apply_kernel", 2000)
        job.sync()

    assert [each.rule for each in findings(steps(step))] == rules


@pytest.mark.parametrize(("compiling", "rules"), [({0}, []), ({0, 3}, ["recompile"])])
def test_only_compilation_after_the_first_is_a_finding(findings, compiling, rules):
    numbers = iter(range(6))

    def step(job):
        if (number := next(numbers)) in compiling:
            with job.range("_compile.compile_inner (dynamo_timed)"):
                job.host(2_000_000)
        with job.op(f"Torch-Compiled Region: 0/{sum(each <= number for each in compiling) - 1}"):
            job.model()
        job.sync()

    assert [each.rule for each in findings(steps(step, count=6))] == rules
