"""Sketches gradients and updates, and keeps both sides of a parity check on one path.

On a free run, rounding grows until no tolerance tells a sound change from a bug. So just before each
optimizer step the real gradients are recorded and then replaced by seeded noise: both sides follow
one path, and the model and the optimizer are tested apart. The last steps run free.
"""

from __future__ import annotations

import zlib
from typing import Any

import torch

from . import virtual
from .hooks import Call, argument
from .machine import rank_facts
from .private import local_part
from .sketch import sketch
from .task import Process, Task
from .tensors import tensors_in

# The tensors of one step beyond these are left out, which bounds a step that holds a whole evaluation.
MOST_CALLS = 64
MOST_TENSORS_A_CALL = 64
GROUP_SETTINGS = (
    "lr",
    "betas",
    "eps",
    "weight_decay",
    "momentum",
    "dampening",
    "nesterov",
    "amsgrad",
    "alpha",
)


class Forcing(Task):
    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._step = 0
        self._sketches: dict[str, dict[str, Any]] = {}
        self._facts: dict[str, Any] = {}  # these must be equal
        self._calls: dict[str, int] = {}
        self._before: list[tuple[str, Any, torch.Tensor]] = []
        self._depth = 0
        self._owned: set[int] = set()

    @property
    def _forced(self) -> bool:
        return bool(self.plan.get("whole")) or self._step < self.plan["steps"]

    def _record(
        self, kind: str, name: str, value: Any, most: int = MOST_TENSORS_A_CALL, **facts: Any
    ) -> None:
        with virtual.aside():
            for position, (path, tensor) in enumerate(tensors_in(value)):
                if position < most and (found := sketch(tensor)) is not None:
                    self._sketches[f"{kind} {name}{path}"] = {**found, **facts}

    def _numbered(self, name: str) -> str | None:
        count = self._calls[name] = self._calls.get(name, 0) + 1
        return None if count > MOST_CALLS else name if count == 1 else f"{name} (call {count})"

    def _parameters(self) -> dict[int, tuple[str, Any]]:
        return {
            id(parameter): (f"{name}.{key}", parameter)
            for name, module in reversed(self.process.models.names().values())
            for key, parameter in module.named_parameters(recurse=False)
        }

    def _before_update(self, optimizer: Any, call: Call) -> Call:
        known = self._parameters()
        label = self._numbered("update") or "update"
        suffix = label.removeprefix("update")
        parameters = [
            (known.get(id(parameter), (f"parameter {index} of group {number}",))[0] + suffix, parameter)
            for number, group in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(group["params"])
        ]
        groups = (group for group in optimizer.param_groups for _ in group["params"])
        for (name, _), group in zip(parameters, groups):  # noqa: B905
            self._facts[f"setting of {name}"] = {
                key: _plain(group[key]) for key in GROUP_SETTINGS if key in group
            }
        self._owned.update(id(parameter) for _, parameter in parameters)
        with virtual.aside():
            self._before = [
                (name, each, local_part(each).detach().to("cpu", copy=True)) for name, each in parameters
            ]
        closure = argument(call, 1, "closure")
        if not callable(closure):
            self._force(parameters, optimizer)
            return call

        def forced_closure() -> Any:
            loss = closure()
            self._force(parameters, optimizer)
            return loss

        args, kwargs = call
        if len(args) < 2:
            return args, {**kwargs, "closure": forced_closure}
        return (args[0], forced_closure, *args[2:]), kwargs

    @virtual.aside()
    def _force(self, parameters: list[tuple[str, Any]], optimizer: Any) -> None:
        # A GradScaler leaves it to a fused optimizer to unscale the gradients, and to skip the step.
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is not None and bool(found_inf):
            self._before = []
            return
        scale = getattr(optimizer, "grad_scale", None)
        scale = 1.0 if scale is None else float(scale)
        last = self._step == self.plan["steps"] - 1
        norms, rank = self.plan.get("norms", {}), rank_facts()["rank"]
        for name, parameter in parameters:
            if parameter.grad is None or f"gradient {name}" in self._sketches:
                continue
            gradient = local_part(parameter.grad).detach()
            self._record("gradient", name, gradient if scale == 1.0 else gradient / scale)
            own = self._sketches.get(f"gradient {name}")
            if own is None or gradient.is_sparse or own["irregular"] or self.plan.get("whole"):
                continue
            key = f"{self._step} gradient {name}"
            norm = norms.get(f"{key} on {rank}", norms.get(key, own["norm"]))
            seed = zlib.crc32(f"{name} {self._step} {self.plan['seed'] if last else 0}".encode())
            generator = torch.Generator(device=gradient.device).manual_seed(seed)
            noise = torch.randn(
                gradient.shape, generator=generator, device=gradient.device, dtype=torch.float32
            )
            gradient.copy_(noise.mul_(scale * norm / max(1, gradient.numel()) ** 0.5))

    @virtual.aside()
    def _after_update(self) -> None:
        for name, parameter, before in self._before:
            after = local_part(parameter).detach().cpu().to(torch.promote_types(before.dtype, torch.float32))
            # An update far smaller than its weight is mostly the rounding of that weight.
            is_exact = not (before.is_floating_point() or before.is_complex())  # such as a step counter
            rounding = 0.0 if is_exact else float(after.norm()) * torch.finfo(before.dtype).eps
            self._record("update", name, after - before, rounding=rounding)
        self._before = []


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    return value if value is None or isinstance(value, (bool, str)) else float(value)
