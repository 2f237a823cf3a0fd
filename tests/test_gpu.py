"""The CUDA paths, for `make gpu-check`."""

import pandas as pd
import pytest

from flopsan import api

pytestmark = pytest.mark.gpu


def test_kernels_shapes_and_memory_are_recorded_and_placed(project):
    project.copy_example("classifier")
    analysis = api.analyze("train.py", cwd=project.folder, steps=20)
    events = pd.read_parquet(analysis.folder / "events.parquet")
    kernels = events[(events["kind"] == "kernel") & (events["step"] >= 0)]
    attention = kernels[kernels["line"] == project.line("train.py", "scaled_dot_product_attention")]
    assert set(attention["phase"]) == {"forward", "backward"}
    assert (kernels["file"] == "train.py").mean() > 0.95
    assert (api.table("memory", analysis.folder)["device"] >= 0).any()
    assert "[8, 192" in "".join(events["shapes"].unique())
    (device,) = analysis.summary.devices
    assert 0 < device.busy_ns <= device.span_ns
    assert analysis.summary.peak_device_bytes > 0
    assert "copy:0" in api.graph(cwd=project.folder)["graph"]["schedule"]


def test_an_exposed_upload_comes_first_with_its_bytes(project):
    project.write(
        "infer.py",
        """
        import torch
        model, images = torch.nn.Linear(1024, 8).cuda(), torch.ones(65536, 1024)
        while True:
            batch = images.cuda()
            model(batch)
        """,
    )
    finding = api.analyze("infer.py", cwd=project.folder, steps=10).findings[0]
    assert (finding.rule, finding.line, finding.size_bytes) == ("host-device-copy", 4, 10 * 65536 * 1024 * 4)


def test_the_examples_rewrites_pass_parity_on_the_gpu(project):
    project.copy_example("gpt")
    result = api.optimize(
        "train.py", ["--batch-size", "32", "--context", "1024"], cwd=project.folder, steps=20
    )
    assert "drop-collector" in {each.rewrite for each in result.candidates if each.kept}
    assert all(each.verdict.parity and each.verdict.parity.ok for each in result.candidates)
