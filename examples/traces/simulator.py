"""Writes a synthetic torch.profiler trace, by playing a host and a GPU's queue. Times are in microseconds."""

import json
from contextlib import contextmanager
from pathlib import Path

PROCESS, MAIN_THREAD, AUTOGRAD_THREAD = 100, 100, 101
COMPUTE_STREAM = 7
CALL_US = 4  # of one call to the CUDA runtime


class Simulator:
    def __init__(self, gpu="NVIDIA H100 80GB HBM3", rank=None):
        self.gpu, self.rank = gpu, rank
        self.events, self.thread = [], MAIN_THREAD
        self.now = 1_000_000.0
        self.free_at = {}  # for each stream, when its queue will be empty

    def host(self, duration):
        self.now += duration

    @contextmanager
    def _span(self, category, name, **arguments):
        start = self.now
        self.now += 1
        yield
        self.now += 1
        self._add(category, name, PROCESS, self.thread, start, self.now - start, arguments)

    def _add(self, category, name, process, thread, start, duration, arguments):
        times = {"ts": round(start, 3), "dur": round(duration, 3)}
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": process,
                "tid": thread,
                **times,
                "args": arguments,
            }
        )

    def call(self, frame):
        """A Python call, named as `train.py(12): main`."""
        return self._span("python_function", frame)

    def range(self, name):
        return self._span("user_annotation", name)

    def step(self, number):
        return self.range(f"ProfilerStep#{number}")

    def op(self, name, *shapes, dtype="float", sequence=None):
        arguments = {"Input Dims": list(shapes), "Input type": [dtype] * len(shapes)}
        return self._span("cpu_op", name, **arguments, **({"Sequence number": sequence} if sequence else {}))

    @contextmanager
    def backward(self, node, sequence=None):
        self.thread = AUTOGRAD_THREAD
        with self.op(f"autograd::engine::evaluate_function: {node}", sequence=sequence):
            yield
        self.thread = MAIN_THREAD

    def runtime(self, name, duration):
        self._add(
            "cuda_runtime", name, PROCESS, self.thread, self.now, duration, {"correlation": len(self.events)}
        )
        self.now += duration

    def _enqueue(self, call, category, name, duration, stream, wait, **arguments):
        start = max(self.now + CALL_US, self.free_at.get(stream, 0))
        self.free_at[stream] = start + duration
        arguments.update(correlation=len(self.events), device=0, stream=stream)
        self.runtime(call, start + duration + 2 - self.now if wait else CALL_US)
        self._add(category, name, 0, stream, start, duration, arguments)

    def kernel(self, name, duration, stream=COMPUTE_STREAM, wait=False, **arguments):
        self._enqueue("cudaLaunchKernel", "kernel", name, duration, stream, wait, **arguments)

    def run(self, op, kernel, duration, *shapes, host=10, **facts):
        """An op that launches one kernel."""
        with self.op(op, *shapes, **facts):
            self.host(host)
            self.kernel(kernel, duration)

    def copy(self, direction, size_bytes, gigabytes_a_second, memory="Pageable", op="aten::to"):
        """A blocking copy, `HtoD` or `DtoH`."""
        ends = f"{memory} -> Device" if direction == "HtoD" else f"Device -> {memory}"
        duration = 2 + size_bytes / gigabytes_a_second / 1000
        with self.op(op), self.op("aten::copy_"):
            name = f"Memcpy {direction} ({ends})"
            self._enqueue(
                "cudaMemcpyAsync", "gpu_memcpy", name, duration, COMPUTE_STREAM, True, bytes=size_bytes
            )
            self.sync("cudaStreamSynchronize")

    def sync(self, name="cudaDeviceSynchronize"):
        self.runtime(name, max([self.now, *self.free_at.values()]) + CALL_US - self.now)

    def memory(self, allocated_bytes, reserved_bytes):
        arguments = {"Device Type": 1, "Device Id": 0}
        arguments.update({"Total Allocated": allocated_bytes, "Total Reserved": reserved_bytes})
        place = {"pid": PROCESS, "tid": self.thread, "ts": self.now}
        self.events.append(
            {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", **place, "args": arguments}
        )

    def save(self, path):
        document = {
            "schemaVersion": 1,
            "synthetic": True,
            "deviceProperties": [{"id": 0, "name": self.gpu, "totalGlobalMem": 80 * 10**9}],
            **({} if self.rank is None else {"distributedInfo": {"rank": self.rank}}),
            "traceEvents": self.events,
        }
        Path(path).write_text(json.dumps(document))
        return path
