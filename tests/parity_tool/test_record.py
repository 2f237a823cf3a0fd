import collections
import dataclasses
import enum
import json
import math
import os
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch.overrides import TorchFunctionMode

import parity
from parity._projections import sketch, sketch_later
from parity.compare import compare

VALUES = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass
class Result:
    loss: object


def test_when_off_nothing_is_called_or_written():
    parity.record_lazy("x", lambda: 1 / 0)
    parity.record("y", object())
    assert parity.flush() is None
    assert not os.listdir()


@pytest.mark.parametrize(("setting", "on"), [("1", True), ("0", False), ("", False)])
def test_only_parity_1_turns_it_on(monkeypatch, setting, on):
    monkeypatch.setenv("PARITY", setting)
    assert parity.enabled() is on


def test_a_record_has_a_tag_a_value_and_a_tolerance(recorded):
    limits = {"rtol": 0, "atol": 1e-12, "note": ""}
    assert recorded(1.5) == [{"tag": "x", "value": 1.5, "error_tolerance": limits}]


@pytest.mark.parametrize("form", [dict, SimpleNamespace, parity.Tolerance])
def test_keywords_outrank_the_tolerance_which_outranks_the_default(recorded, form):
    parity.set_default_tolerance(rtol=1, atol=1, note="default")
    assert recorded(0)[0]["error_tolerance"] == {"rtol": 1, "atol": 1, "note": "default"}
    (found,) = recorded(0, rtol=3, tolerance=form(rtol=2, atol=2, note="given"))
    assert found["error_tolerance"] == {"rtol": 3, "atol": 2, "note": "given"}


@pytest.mark.parametrize("options", [{"rtol": -1}, {"atol": math.nan}, {"tolerance": {"rtoll": 1}}])
def test_a_bad_tolerance_is_refused(recorded, options):
    with pytest.raises(ValueError, match="tol"):
        recorded(0, **options)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor(1.5, requires_grad=True), 1.5),
        (torch.tensor([[2.0]], dtype=torch.bfloat16), 2.0),
        (torch.tensor(True), True),
        (numpy.float32(0.5), 0.5),
        (numpy.longdouble(0.5), 0.5),
        (numpy.bool_(False), False),
        (numpy.array([7]), 7),
        (1 + 2j, {"real": 1.0, "imag": 2.0}),
        (Result((torch.tensor(1), None)), {"loss": [1, None]}),
        ({1: "a", "1": "b"}, {"1": "a", "'1'": "b"}),
        ({10, 9}, [9, 10]),
        (collections.deque([Path("a"), torch.float16]), ["a", "torch.float16"]),
        (enum.Enum("Mode", "TRAIN").TRAIN, "Mode.TRAIN"),
        (-math.inf, -math.inf),
    ],
)
def test_values_become_plain_json(recorded, value, expected):
    assert repr(recorded(value)[0]["value"]) == repr(expected)


def test_later_changes_do_not_reach_a_record(recorded):
    value = [torch.tensor(1.0), torch.ones(3), VALUES.clone(), numpy.ones(3), numpy.ones(99)]
    before = recorded(value)
    parity.reset()
    parity.record("x", value)
    for item in value:
        item += 1
    value.clear()
    assert json.loads(Path(parity.flush()).read_text()) == before


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x.bfloat16(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to_sparse(),
        lambda x: (x * 1j).conj(),
        lambda x: x > 0,
        lambda x: (x * 100).long(),
        lambda x: x.masked_fill(x > 1, -math.inf),
        lambda x: x.numpy(),
        lambda x: x.numpy() * 1j,
        lambda x: x.numpy().astype(str),
        lambda x: x.masked_fill(x > 1, -math.inf).numpy(),
        lambda x: numpy.ma.masked_less(x.numpy(), 0),
    ],
)
def test_a_tensor_matches_itself_and_not_its_reordering(recorded, convert, rows):
    base = recorded(convert(VALUES[:rows]), rtol=1e-2)
    assert compare(base, recorded(convert(VALUES[:rows].clone()))).ok
    assert not compare(base, recorded(convert(VALUES[:rows].flip(1)))).ok


@pytest.mark.parametrize(
    "value", [torch.full((n,), math.nan) for n in (1, 5, 99)] + [numpy.full(99, math.nan)]
)
def test_a_nan_in_a_tensor_fails_even_against_itself(recorded, value):
    assert "NaN" in compare(recorded(value), recorded(value)).first_difference


@pytest.mark.parametrize("limit", ["rtol", "atol"])
def test_a_sketch_is_judged_on_the_scale_of_one_element(recorded, limit):
    base = recorded(VALUES, **{limit: 1e-3})
    assert compare(base, recorded(VALUES + 3e-4)).ok
    assert not compare(base, recorded(VALUES + 3e-3)).ok


def test_one_changed_token_among_many_fails(recorded):
    tokens = torch.arange(200_000) % 50_000
    base = recorded(tokens)
    tokens[777] += 1
    assert not compare(base, recorded(tokens)).ok


@pytest.mark.parametrize(("changed", "word"), [(VALUES.double(), "dtype"), (VALUES.view(50, 40), "shape")])
def test_another_dtype_or_shape_fails(recorded, changed, word):
    assert word in compare(recorded(VALUES, rtol=1), recorded(changed)).first_difference


def test_what_cannot_be_read_warns_and_never_passes(recorded):
    loop = []
    loop.append(loop)
    for value in (object(), torch.ones(3, device="meta"), loop):
        with pytest.warns(UserWarning, match="cannot read"):
            found = recorded(value)
        assert "cannot be compared" in compare(found, found).first_difference


def test_recording_reads_nothing_back_from_a_tensor():
    called = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.add(function.__name__)
            return function(*args, **kwargs or {})

    parity.set_enabled(True)
    with Watch():
        parity.record("x", [VALUES, VALUES[0], VALUES[0, 0]])
    assert "clone" in called
    assert not called & {"item", "tolist", "numpy", "nonzero", "__bool__", "__float__", "__int__"}


@pytest.mark.parametrize("tensor", [VALUES, VALUES.log(), VALUES.long()])
def test_the_deferred_sketch_equals_the_immediate_one(tensor):
    assert sketch_later(tensor).read() == {**sketch(tensor), "nans": tensor.isnan().sum()}


def test_a_failed_write_leaves_the_old_file_whole(recorded, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    before = recorded(1)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError):
        recorded(2)
    assert os.listdir() == ["recorded.json"]
    assert json.loads(Path("recorded.json").read_text()) == before
