"""How fast is `flopsan check`, beside TorchFix?

Usage: python benchmarks/check.py [--peer VENV] [--every N]

Both read a copy of torch's `nn` and `distributed`, as whole processes. TorchFix is so slow that it is given
only every Nth file, and its start-up is taken off. Linux only.
"""

import argparse
import compileall
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from traces import HERE, measure

PEER = "torchfix==0.7.0"
FOLDERS = ("nn", "distributed")


def lines_of(files):
    return sum(file.read_bytes().count(b"\n") for file in files)


def show(name, usage, more):
    print(f"{name:22} {usage.seconds:6.2f} s  {usage.cpu_seconds:6.2f} s of CPU  {more}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--peer", type=Path, default=HERE.parent / ".venv" / "torchfix", help="made if absent"
    )
    parser.add_argument("--every", type=int, default=10)
    options = parser.parse_args()
    torchfix = options.peer.absolute() / "bin" / "torchfix"
    if not torchfix.exists():
        subprocess.run([sys.executable, "-m", "venv", options.peer], check=True)
        subprocess.run([torchfix.with_name("python"), "-m", "pip", "install", "--quiet", PEER], check=True)
    compileall.compile_dir(HERE.parent / "flopsan", quiet=1)
    torch = Path(importlib.util.find_spec("torch").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "torch"
        for name in FOLDERS:
            shutil.copytree(torch / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        (copy / "__init__.py").write_text("import torch\n")
        files = sorted(copy.rglob("*.py"))
        command = [sys.executable, "-m", "flopsan", "check", "--exit-zero"]
        cold, warm = measure(command, folder), measure(command, folder)
        with (copy / "nn" / "functional.py").open("a") as file:
            file.write("edited = True\n")
        edited = measure(command, folder)
        sample = files[:: options.every]
        idle, peer = (
            measure([torchfix, "-j", "1", *each], folder) for each in ([copy / "__init__.py"], sample)
        )
        ours, theirs = (
            lines_of(files) / cold.cpu_seconds,
            lines_of(sample) / (peer.cpu_seconds - idle.cpu_seconds),
        )
        print(f"{len(files)} files, {lines_of(files):,} lines")
    show("TorchFix, on its part", peer, f"{theirs:,.0f} lines a CPU-second")
    show("flopsan, cold", cold, f"{ours:,.0f} lines a CPU-second, {ours / theirs:.0f} times TorchFix")
    print(f"{'':22} {cold.peak_bytes / 1e6:,.0f} MB in all its processes together")
    show("a second run", warm, f"{warm.seconds / cold.seconds:.0%} of the first")
    show("after one edit", edited, f"{edited.seconds / cold.seconds:.0%} of the first")


if __name__ == "__main__":
    main()
