"""The task behind the gate's parity check: sketch what the job computes, step by step."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import batches, horizon, private
from .dropout import Dropout
from .ending import Ending
from .forcing import Forcing
from .hooks import Call, EndOfEpoch, Scaled, argument, is_batch
from .imports import after_import
from .lasting import Lasting
from .machine import rank_facts
from .schedule import EPOCH_STEPS
from .task import Process
from .tensors import on_gpu, tensor_like

EVAL_STEP = 1
STATE_EVERY = 5  # frozen weights are large and rarely change
MOST_TENSORS_A_FILE = 4096
MOST_INNER_CALLS = 512


class Sketching(Forcing):
    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._names: dict[int, str] = {}
        self._narrow = False
        self._lasting, self._batches = Lasting(process.models), batches.Batches()
        self._dropout = Dropout(self.plan.get("dropout_off", False))
        self._schedulers: list[Any] = []
        self._reached: set[str] = set()
        self._looked_inside: set[tuple[str, bool]] = set()
        self._inside: str | None = None  # added to the tags of inner modules, while those count
        self._inner_left = 0
        self._sampled: set[int] = set()
        self._is_wound_up = self._has_looked_ahead = False
        cut = self.plan.get("cut")
        self._ending = Ending(lambda: self._step >= cut) if cut else None

    def begin(self) -> None:
        self._dropout.install()
        self.process.hooks.around_inner = self._around_inner
        self._watch_schedulers()
        after_import("numpy", lambda module: self._watch_writer(module, "save", self._saved_array))
        after_import(
            "safetensors.torch", lambda module: self._watch_writer(module, "save_file", self._saved_tensors)
        )

    def _watch_schedulers(self) -> None:
        kind = torch.optim.lr_scheduler.LRScheduler
        original = kind.__init__

        @functools.wraps(original)
        def wrapper(scheduler: Any, *args: Any, **kwargs: Any) -> None:
            original(scheduler, *args, **kwargs)
            self._schedulers.append(scheduler)

        kind.__init__ = wrapper  # type: ignore[method-assign, assignment]

    def _watch_writer(self, module: Any, name: str, saved: Callable[[Call], None]) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._forced and self.process.hooks.thread is not None:
                saved((args, kwargs))
            return original(*args, **kwargs)

        setattr(module, name, wrapper)

    def _name_of(self, module: Any) -> str:
        if id(module) not in self._names:
            self._names.update({key: name for key, (name, _) in self.process.models.names().items()})
        return self._names.get(id(module), type(module).__name__)

    def enter(self, phase: str, subject: Any, call: Call) -> Call:
        if phase == "forward":
            self._before_forward(subject, call)
        elif phase == "backward" and (label := self._numbered("of backward")):
            self._record("loss", label, argument(call, 0, "tensors", "outputs"))
            self._batches.used(trains=True)
        elif is_batch(phase, subject) and not self._batches.asked(subject, self._step):
            raise EndOfEpoch
        elif phase == "loader" and not is_batch(phase, subject) and self._forced:
            self._before_pass(subject)
        elif phase == "checkpoint" and self._forced:
            self._saved(argument(call, 0, "obj"), argument(call, 1, "f"))
        elif phase == "optimizer" and not isinstance(subject, Scaled) and self._forced:
            self._depth += 1
            if self._depth == 1:
                return self._before_update(subject, call)
        return call

    def _before_forward(self, module: Any, call: Call) -> None:
        is_model = self.process.models.note(module)[0]
        if is_model and not (module.training and torch.is_grad_enabled()) and self._owned:
            self._batches.used(trains=False)
        if self._forced:
            name = self._name_of(module)
            self._narrow = self._narrow or _is_narrow()
            if label := self._numbered(f"to {name}"):
                self._record(
                    "input", label, {**dict(enumerate(call[0][1:])), **call[1]}, optional=not is_model
                )
            if is_model and self._step == EVAL_STEP and module.training and self._calls[f"to {name}"] == 1:
                self._record_in_eval(name, module, call)
            # Inner modules say where a difference begins. That is at a model's first call in each mode.
            if (name, module.training) not in self._looked_inside:
                self._looked_inside.add((name, module.training))
                self._inside, self._inner_left = "", MOST_INNER_CALLS
        self._dropout.before(module)

    def _around_inner(self, module: Any, run: Any) -> Any:
        self._dropout.before(module)
        result = run()
        if self._inside is not None and self._inner_left > 0:
            self._inner_left -= 1
            if label := self._numbered(f"{self._name_of(module)}{self._inside}"):
                self._record("inner", label, result, most=1)
        return result

    def _before_pass(self, loader: Any) -> None:
        label = self._numbered("loader") or "loader"
        self._facts[label] = batches.describe(loader)
        if self.plan.get("replay") and id(loader.dataset) not in self._sampled:
            self._sampled.add(id(loader.dataset))
            self._record("sample", f"of dataset {len(self._sampled)}", batches.some_samples(loader))

    def _saved_array(self, call: Call) -> None:
        value = argument(call, 1, "arr")
        # numpy pickles a dict, whose keys and tensors can still be compared.
        value = value if isinstance(value, dict) else tensor_like(value)
        if value is not None:
            self._saved(value, argument(call, 0, "file"))

    def _saved_tensors(self, call: Call) -> None:
        self._saved(argument(call, 0, "tensors"), argument(call, 1, "filename"))

    def _saved(self, value: Any, target: Any) -> None:
        """Files go by their order, since their names may hold the time."""
        if isinstance(target, (str, os.PathLike)) or hasattr(target, "name"):
            label = self._numbered("file")
            value = value.state_dict() if isinstance(value, torch.nn.Module) else value
            self._reached.add("a save")
            if label:
                self._facts[f"saved {label}"] = (
                    {"keys": sorted(map(str, value))} if isinstance(value, dict) else {}
                )
                self._record("saved", label, value, most=MOST_TENSORS_A_FILE)

    def _record_in_eval(self, name: str, module: Any, call: Call) -> None:
        """A short run may never reach the job's own evaluation, so run the model once in eval mode."""
        if not self._owned or any(
            "FSDP" in kind.__name__ or "FullySharded" in kind.__name__ for kind in type(module).__mro__
        ):
            return
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module
        hooks = self.process.hooks
        modes = [(each, each.training) for each in module.modules()]
        rates, self._dropout.rates = self._dropout.rates, []
        self._inside, self._inner_left = " in eval mode", MOST_INNER_CALLS
        hooks.phases.append("forward")
        try:
            for each, _ in modes:
                each.training = False
            devices = [torch.cuda.current_device()] if on_gpu() else []
            with torch.no_grad(), torch.random.fork_rng(devices):
                self._record("output", f"of {name} in eval mode", module(*call[0][1:], **call[1]))
        except Exception as error:
            self._sketches[f"output of {name} in eval mode"] = {"error": type(error).__name__}
        finally:
            hooks.phases.pop()
            self._facts[f"dropout of {name} in eval mode"] = {"rates": sorted(self._dropout.rates)}
            self._inside, self._dropout.rates = None, rates
            for each, training in modes:
                each.training = training
            torch.clear_autocast_cache()  # it now holds weights that were cast without a gradient

    def exchange(self, iterator: Any, batch: Any) -> Any:
        replay = self.plan.get("replay")
        if not replay:
            return batch
        if self._forced and (label := self._numbered("batch")):
            self._record("own", label, batch)
        rank = rank_facts()["rank"]
        hooks = self.process.hooks
        thread, hooks.thread = hooks.thread, None  # this save is not the job's
        try:
            return self._batches.replayed(batch, replay["folder"], rank, replay["records"])
        finally:
            hooks.thread = thread

    def leave(self, phase: str, subject: Any, result: Any) -> None:
        if phase == "loader" and not is_batch(phase, subject):
            self._batches.opened(result, self._step)
        if not self._forced:
            return
        if phase == "forward":
            self._inside, is_model = None, self.process.models.note(subject)[0]
            if is_model and self._owned and not (subject.training and torch.is_grad_enabled()):
                self._reached.add("an evaluation")
            if label := self._numbered(f"of {self._name_of(subject)}"):
                self._record("output", label, result, optional=not is_model)
        elif phase == "backward" and (self.process.finder.followed or ("",))[0] == "backward":
            self._force(list(self._parameters().values()), None)  # the job updates its weights by hand
        elif phase == "optimizer" and not isinstance(subject, Scaled):
            self._depth -= 1
            if self._depth == 0:
                self._after_update()

    def step_ended(self, step: int, duration_ns: int) -> bool:
        if self.plan.get("whole"):
            return False
        last = step == self.plan["steps"] - 1
        if not self._has_looked_ahead:
            self._look_ahead()
        if self._forced and not last and step % STATE_EVERY == 0:
            self._record_state()
        if step == self.plan["steps"] - 2:
            self._wind_up()
        self._flush()
        self._step = step + 1
        if last:
            torch.manual_seed(self.plan["seed"])
        return bool(self._step >= self.plan["steps"] + self.plan["free_steps"])

    def _look_ahead(self) -> None:
        self._has_looked_ahead, ahead = True, horizon.horizon()
        project = self.process.project
        stack = [
            [project[each.f_code.co_filename], each.f_lineno] for each in project.frames(sys._getframe())
        ]
        self.journal.write("horizon", **ahead, stack=stack)
        for number, scheduler in enumerate(self._schedulers, 1):
            self._facts[f"schedule {number}"] = horizon.schedule(scheduler)
        if self.plan.get("shorten") and self._owned:
            # With one epoch there is no second to reach, only what follows it.
            has_more = len(ahead["loops"]) != 1 and ahead["loops"][-1:] != [1]
            self._batches.epoch_steps = EPOCH_STEPS if has_more else self.plan["steps"] - 2

    def _flush(self) -> None:
        self._facts["dropout"] = {"rates": sorted(self._dropout.rates)}
        if self._forced and self._batches.training_passes > 1:
            self._reached.add("a second epoch")
        self.journal.write(
            "sketches",
            step=self._step,
            narrow=self._narrow,
            compiled=private.has_compiled(),
            reached=sorted(self._reached),
            sketches=self._sketches,
            facts=self._facts,
        )
        self._sketches, self._facts, self._calls, self._dropout.rates = {}, {}, {}, []

    def _record_state(self) -> None:
        """Weights too, since the job may change them between the optimizer's steps."""
        for name, tensor in self._lasting.tensors(self.process.project.frames(sys._getframe())):
            is_weight = isinstance(tensor, torch.nn.Parameter) or "[" in name
            self._record(
                "weight" if is_weight else "state", name, tensor, optional=id(tensor) not in self._owned
            )

    def _wind_up(self) -> None:
        """What the job prints and records is compared up to here, where both sides are on one path."""
        self._is_wound_up = True
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        self.journal.write("printed", size_bytes=os.path.getsize(self.plan["log"]))
        parity = sys.modules.get("parity")
        if parity is not None and hasattr(parity, "set_enabled"):
            rank = rank_facts()["rank"]
            parity.flush(os.path.join(self.plan["records"], f"tags-{rank}.json"))
            parity.set_enabled(False)

    def finish(self, end_ns: int) -> None:
        if not self._is_wound_up:
            if self._forced:
                self._record_state()
                for name, value in self._ending.variables() if self._ending else ():
                    self._record("output", name, value, optional=True)
            self._wind_up()
        if self._sketches:
            self._flush()


def _is_narrow() -> bool:
    """Whether the job computes in a format narrower than its float32 tensors suggest."""
    reduced = on_gpu() and (torch.get_float32_matmul_precision() != "highest")
    return bool(reduced or torch.is_autocast_enabled("cuda" if on_gpu() else "cpu"))
