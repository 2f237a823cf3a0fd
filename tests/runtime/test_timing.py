import os

import pytest

from flopsan.runtime.probe.timing import move_to


@pytest.fixture
def masks(monkeypatch):
    asked = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 5}, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: asked.append(cores), raising=False)
    return asked


def test_a_turn_starts_on_the_core_that_it_is_given_and_keeps_its_affinity(masks):
    move_to(5)
    assert masks == [{5}, {2, 5}]


@pytest.mark.parametrize("core", [-1, 3])
def test_a_job_is_never_moved_to_a_core_that_it_may_not_use(masks, core):
    move_to(core)
    assert masks == []
