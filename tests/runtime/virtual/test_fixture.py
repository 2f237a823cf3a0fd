import pytest
import torch


def test_a_block_within_its_budget_passes(virtual_gpu):
    model = torch.nn.Linear(4, 4).cuda()
    with virtual_gpu.budget(max_syncs=1, max_bytes=16, steps=2):
        for _ in range(2):
            model(torch.ones(4).cuda())


def test_a_block_over_its_budget_fails_with_the_lines(virtual_gpu):
    message = r"1 sync, and the budget is 0\.\n  1 x .*test_fixture.py:\d+: aten::item"
    with pytest.raises(pytest.fail.Exception, match=message), virtual_gpu.budget(max_syncs=0):
        torch.ones((), device="cuda").item()


def test_a_fault_fails_any_budget(virtual_gpu):
    with pytest.raises(pytest.fail.Exception, match="read before any sync"), virtual_gpu.budget():
        torch.ones(2, device="cuda").to("cpu", non_blocking=True).sum()
