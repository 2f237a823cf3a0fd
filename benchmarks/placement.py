"""How much op time is placed on a line of the project, on the right one, and what does the placing cost?

Usage: python benchmarks/placement.py

Each job prints the time of its own steps. It runs in turn under flopsan and under plain torch.profiler
(CPU activity and shapes). Each run is scaled by its own unprofiled steps, which cancels most of the
difference between one process and the next.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import pandas as pd
from plants import ORIGINAL

from flopsan import api

ROUNDS = 5
STEPS = 10
LOOP = """
import sys, time
profiler = torch.profiler.profile(record_shapes=True)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(19 if "plain" in sys.argv else 999):
    if step == 13 and "plain" in sys.argv:
        profiler.start()
    began = time.perf_counter()
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()
    print("took", torch.autograd._profiler_enabled(), time.perf_counter() - began)
if "plain" in sys.argv:
    profiler.stop()
"""
CLASSIFIER = ORIGINAL.partition("def main")[0].replace("parse_args()", "parse_args({})") + (
    "model = Classifier()\nloss = lambda: model(torch.randint(99, (8, args.length))).sum()\n"
)
# One op a line, each of its own kind and a few microseconds long, so that a misplaced one shows.
UNARY = ("sin", "cos", "tanh", "sigmoid", "erf", "atan", "neg", "abs")
JOBS = {
    "transformer": CLASSIFIER.format("['--layers', '4']"),
    "transformer, 96 tiny layers": CLASSIFIER.format("['--layers', '96', '--width', '16', '--length', '8']"),
    "convolutions": """
import torch
from torch import nn
layer = lambda width: nn.Sequential(nn.LazyConv2d(width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
model = nn.Sequential(*(layer(32) for _ in range(8)))
loss = lambda: model(torch.randn(32, 3, 32, 32)).mean()
loss()
""",
    "Hugging Face GPT-2": """
import torch, transformers
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=192, n_layer=6, vocab_size=4000))
tokens = torch.randint(4000, (2, 128))
loss = lambda: model(tokens, labels=tokens).loss
""",
    "a loop of plain Python": CLASSIFIER.format("['--layers', '1']")
    + """
model_loss = loss
def loss():
    total = 0
    for number in range(1_000_000):
        total += number % 7
    return model_loss()
""",
    "one tiny op a line": """
import torch
model = torch.nn.Linear(8, 8)
def loss():
    x = model(torch.ones(8))
    for _ in range(400):
"""
    + "".join(f"        x = x.{name}()\n" for name in UNARY)
    + "    return x.sum()\n",
}


def slowdown(output):
    """A profiled step over an unprofiled one, and the unprofiled one in seconds."""
    rows = [line.split()[1:] for line in output.splitlines() if line.startswith("took")][3:]
    plain, profiled = (median(float(s) for on, s in rows if on == state) for state in ("False", "True"))
    return profiled / plain, plain


def rightly_placed(analysis, source):
    events = pd.read_parquet(analysis.folder / "events.parquet")
    ops = events[(events["op"] == events["id"]) & (events["step"] >= 0)]
    lines = {line.strip()[6:-2]: n for n, line in enumerate(source.split("\n"), 1) if "x = x." in line}
    kinds = ops["name"].str.extract(r"(?:aten::|: )([A-Za-z]+?)(?:Backward0)?$")[0].str.lower()
    known = kinds.isin(UNARY) & (ops["phase"] != "optimizer")
    return int((ops.loc[known, "line"] == kinds[known].map(lines)).sum()), int(known.sum())


def main():
    passed = True
    for name, source in JOBS.items():
        ours, theirs, steps_s = [], [], []
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "train.py").write_text(source + LOOP)
            for _ in range(ROUNDS):
                analysis = api.analyze("train.py", cwd=folder, steps=STEPS)
                ours.append(slowdown((analysis.folder / "launches/1/job.log").read_text())[0])
                command = [sys.executable, "train.py", "plain"]
                ratio, step_s = slowdown(
                    subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
                )
                theirs.append(ratio)
                steps_s.append(step_s)
            exact = (
                "{:,} of {:,} ops on their own line".format(*rightly_placed(analysis, source))
                if "x.sin" in source
                else ""
            )
        ratio, placed = median(ours) / median(theirs), analysis.summary.placed_share
        print(
            f"{name:28} {median(steps_s) * 1e3:4.0f} ms  placed {placed:6.1%}  "
            f"{ratio:.2f}x torch.profiler  {exact}",
            flush=True,
        )
        passed &= placed >= 0.95 and ratio <= 1.15
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
