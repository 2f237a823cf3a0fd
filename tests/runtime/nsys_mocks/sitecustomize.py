"""Gives a job's torch the NVTX calls of a CUDA build, for the mock of nsys or for a real one."""

import ctypes
import itertools
import json
import os
import threading
import time
from types import SimpleNamespace

from _flopsan_probe.imports import after_import


def log(call, text=b""):
    row = [call, text.decode(), time.monotonic_ns(), os.getpid(), threading.get_native_id()]
    # Opened natively, as nsys does: the probe would redirect Python's `open`.
    file = ctypes.CDLL(None).open(os.environb[b"MOCK_NVTX_LOG"], os.O_WRONLY | os.O_APPEND)
    os.write(file, json.dumps(row).encode() + b"\n")
    os.close(file)


def nvtx(call, *text):
    arguments = [each.encode() for each in text]
    if "MOCK_NVTX_LOG" in os.environ:
        return log(call, *arguments)
    return getattr(library, f"nvtx{call}")(*arguments)


def give_gpu(cuda):
    calls = ("RangePushA", "RangePop", "RangeStartA", "MarkA")
    cuda.device_count = lambda: 1
    cuda.nvtx._nvtx = SimpleNamespace(
        **{call[0].lower() + call[1:]: lambda *text, call=call: nvtx(call, *text) for call in calls}
    )


def give_op_ranges(profiler):
    """emit_nvtx itself runs, but the observer that it enables is not in a CPU build."""
    modes, numbers = [], itertools.count(1)

    def enable(*_):
        from torch.utils._python_dispatch import TorchDispatchMode

        class Ranges(TorchDispatchMode):
            @classmethod
            def _should_skip_dynamo(cls):
                return False

            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                sizes = [list(getattr(each, "shape", ())) for each in args]
                nvtx("RangePushA", f"{op._schema.name}, op_id = {next(numbers)}, sizes = {sizes}")
                try:
                    return op(*args, **kwargs or {})
                finally:
                    nvtx("RangePop")

        modes.append(Ranges().__enter__())

    profiler._enable_profiler = enable
    profiler._disable_profiler = lambda: modes.pop().__exit__(None, None, None)


library = None if "MOCK_NVTX_LOG" in os.environ else ctypes.CDLL("libnvToolsExt.so.1")
after_import("torch.cuda", give_gpu)
after_import("torch.autograd.profiler", give_op_ranges)
