"""Trains a small GPT to predict bytes from hashed byte pairs, with three habits that cost it time."""

import argparse
import gc
from pathlib import Path

import torch
import torch.nn.functional as F
from model import GPT

BUCKETS = 65536

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--context", type=int, default=384)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
text = torch.tensor(list(Path(argparse.__file__).read_bytes()), device=device)
pairs = (text[:-1] * 256 + text[1:]) % BUCKETS
model = GPT(BUCKETS, args.context).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step in range(args.steps):
    starts = torch.randint(len(text) - args.context - 2, (args.batch_size, 1), device=device)
    positions = starts + torch.arange(args.context, device=device)
    logits = model(pairs[positions])
    loss = F.cross_entropy(logits.flatten(0, 1), text[positions + 2].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    gc.collect()
    if step % 1000 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
        torch.save(model.state_dict(), "checkpoint.pt")
