"""The task behind the gate's parity check: sketch what the job computes, step by step.

On a free run, rounding grows until no tolerance tells a sound change from a bug. So just before each
optimizer step the real gradients are recorded and then replaced by seeded noise: both sides follow
one path, and the model and the optimizer are tested apart. The last steps run free.
"""

from __future__ import annotations

import gc
import zlib
from typing import Any

import torch

from .hooks import Call, Scaled
from .sketch import sketch
from .task import Process, Task
from .tensors import tensors_in

EVAL_STEP = 1
STATE_EVERY = 4  # frozen weights are large and rarely change
# The tensors of one step beyond these are left out, which bounds a step that holds a whole evaluation.
MOST_CALLS = 64
MOST_TENSORS_A_CALL = 64


class Sketching(Task):
    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._step = 0
        self._sketches: dict[str, dict[str, Any]] = {}
        self._calls: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._before: list[tuple[str, Any, torch.Tensor]] = []
        self._depth = 0
        self._owned: set[int] = set()
        self._bystanders: list[Any] | None = None
        self._narrow = False

    @property
    def _forced(self) -> bool:
        return bool(self.plan.get("whole")) or self._step < self.plan["steps"]

    def _record(self, kind: str, name: str, value: Any, **facts: Any) -> None:
        for position, (path, tensor) in enumerate(tensors_in(value)):
            if position < MOST_TENSORS_A_CALL and (found := sketch(tensor)) is not None:
                self._sketches[f"{kind} {name}{path}"] = {**found, **facts}

    def _numbered(self, name: str) -> str | None:
        count = self._calls[name] = self._calls.get(name, 0) + 1
        return None if count > MOST_CALLS else name if count == 1 else f"{name} (call {count})"

    def _name_of(self, module: Any) -> str:
        if id(module) not in self._names:
            self._names.update({key: name for key, (name, _) in self.process.models.names().items()})
        return self._names.get(id(module), type(module).__name__)

    def enter(self, phase: str, subject: Any, call: Call) -> Call:
        args, kwargs = call
        if phase == "forward" and self._forced:
            name = self._name_of(subject)
            self._narrow = self._narrow or _is_narrow()
            if label := self._numbered(f"to {name}"):
                self._record("input", label, {**dict(enumerate(args[1:])), **kwargs})
            if self._step == EVAL_STEP and subject.training and self._calls[f"to {name}"] == 1:
                self._record_in_eval(name, subject, call)
        elif phase == "backward" and args and (label := self._numbered("of backward")):
            self._record("loss", label, args[0])
        elif phase == "optimizer" and not isinstance(subject, Scaled) and self._forced:
            self._depth += 1
            if self._depth == 1:
                return self._before_update(subject, call)
        return call

    def _record_in_eval(self, name: str, module: Any, call: Call) -> None:
        """A short run may never reach the job's own evaluation, so run the model once in eval mode."""
        if not self._owned or isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return
        hooks = self.process.hooks
        modes = [(each, each.training) for each in module.modules()]
        thread, hooks.thread = hooks.thread, None
        try:
            for each, _ in modes:
                each.training = False
            devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            with torch.no_grad(), torch.random.fork_rng(devices):
                self._record("output", f"of {name} in eval mode", module(*call[0][1:], **call[1]))
        except Exception as error:
            self._sketches[f"output of {name} in eval mode"] = {"error": type(error).__name__}
        finally:
            hooks.thread = thread
            for each, training in modes:
                each.training = training
            torch.clear_autocast_cache()  # it now holds weights that were cast without a gradient

    def leave(self, phase: str, subject: Any, result: Any) -> None:
        if not self._forced:
            return
        if phase == "forward" and (label := self._numbered(f"of {self._name_of(subject)}")):
            self._record("output", label, result)
        elif phase == "backward" and (self.process.finder.followed or ("",))[0] == "backward":
            self._force(list(self._parameters().values()), None)  # the job updates its weights by hand
        elif phase == "optimizer" and not isinstance(subject, Scaled):
            self._depth -= 1
            if self._depth == 0:
                for name, parameter, before in self._before:
                    after = parameter.detach().cpu().to(torch.promote_types(before.dtype, torch.float32))
                    # An update far smaller than its weight is mostly the rounding of that weight.
                    rounding = float(after.norm()) * torch.finfo(before.dtype).eps
                    self._record("update", name, after - before, rounding=rounding)
                self._before = []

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
        self._owned.update(id(parameter) for _, parameter in parameters)
        self._before = [(name, each, each.detach().to("cpu", copy=True)) for name, each in parameters]
        args, kwargs = call
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._force(parameters, optimizer)
            return call

        def forced_closure() -> Any:
            loss = closure()
            self._force(parameters, optimizer)
            return loss

        return (
            (args, {**kwargs, "closure": forced_closure})
            if len(args) < 2
            else ((args[0], forced_closure), kwargs)
        )

    def _force(self, parameters: list[tuple[str, Any]], optimizer: Any) -> None:
        # A GradScaler leaves it to a fused optimizer to unscale the gradients, and to skip the step.
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is not None and bool(found_inf):
            self._before = []
            return
        scale = getattr(optimizer, "grad_scale", None)
        scale = 1.0 if scale is None else float(scale)
        last = self._step == self.plan["steps"] - 1
        for name, parameter in parameters:
            if parameter.grad is None or f"gradient {name}" in self._sketches:
                continue
            gradient = parameter.grad.detach()
            self._record("gradient", name, gradient if scale == 1.0 else gradient / scale)
            own = self._sketches.get(f"gradient {name}")
            if own is None or gradient.is_sparse or own["irregular"] or self.plan.get("whole"):
                continue
            norm = self.plan.get("norms", {}).get(f"{self._step} gradient {name}", own["norm"])
            seed = zlib.crc32(f"{name} {self._step} {self.plan['seed'] if last else 0}".encode())
            generator = torch.Generator(device=gradient.device).manual_seed(seed)
            noise = torch.randn(
                gradient.shape, generator=generator, device=gradient.device, dtype=torch.float32
            )
            gradient.copy_(noise.mul_(scale * norm / max(1, gradient.numel()) ** 0.5))

    def step_ended(self, step: int, duration_ns: int) -> bool:
        if self.plan.get("whole"):
            return False
        last = step == self.plan["steps"] - 1
        if self._forced and not last and step % STATE_EVERY == (self.plan["steps"] - 2) % STATE_EVERY:
            self._record_state()
        self._flush()
        self._step = step + 1
        if last:
            torch.manual_seed(self.plan["seed"])
        return bool(self._step >= self.plan["steps"] + self.plan["free_steps"])

    def _flush(self) -> None:
        self.journal.write("sketches", step=self._step, narrow=self._narrow, sketches=self._sketches)
        self._sketches, self._calls = {}, {}

    def _record_state(self) -> None:
        """Buffers, and the weights that no optimizer owns, such as an EMA copy that is never called."""
        named = self.process.models.names()
        if self._bystanders is None:
            others = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
            inner = {id(child) for each in others for child in each.children()}
            roots = [each for each in others if id(each) not in inner and id(each) not in named]
            kinds = [type(each) for each in roots]
            # The collector's order is arbitrary, so only a model that is alone of its class has a name.
            self._bystanders = [each for each in roots if kinds.count(type(each)) == 1]
        modules = list(named.values())
        for root in self._bystanders:
            modules += root.named_modules(prefix=f"uncalled {type(root).__name__}")
        for name, module in modules:
            for key, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ):
                if id(tensor) not in self._owned:
                    self._record("state", f"{name}.{key}", tensor)

    def finish(self, end_ns: int) -> None:
        if self._sketches:
            self._flush()
        lines = {file: sorted(lines) for file, lines in self.process.coverage.lines.items()}
        self.journal.write("coverage", lines=lines)


def _is_narrow() -> bool:
    """Whether the job computes in a format narrower than its float32 tensors suggest."""
    on_gpu = torch.cuda.is_initialized()
    reduced = on_gpu and (torch.get_float32_matmul_precision() != "highest")
    return bool(reduced or torch.is_autocast_enabled("cuda" if on_gpu else "cpu"))
