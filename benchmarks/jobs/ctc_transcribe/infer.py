"""Transcribe a long recording, in windows of ten seconds."""

import string
from argparse import ArgumentParser

import torch as th
from asr.encoder import Recogniser

TOKENS = "_ " + string.ascii_lowercase


def greedy_decode(log_probs):
    ids = th.unique_consecutive(log_probs.argmax(-1))
    return "".join(TOKENS[i] for i in ids.tolist() if i != 0)


def transcribe(model, feats):
    log_probs = model(feats)
    confidence = log_probs.max(-1).values.mean().exp().item()
    return [greedy_decode(row) for row in log_probs], confidence


if __name__ == "__main__":
    ap = ArgumentParser()
    ap.add_argument("--batches", type=int, default=500)
    ap.add_argument("--batch-size", type=int, default=2)
    ap.add_argument("--frames", type=int, default=1000)
    opts = ap.parse_args()

    th.manual_seed(11)
    model = Recogniser(n_mels=80, n_tokens=len(TOKENS))
    model.eval()
    transcript = []
    for n in range(opts.batches):
        feats = th.randn(opts.batch_size, 80, opts.frames)
        lines, confidence = transcribe(model, feats)
        transcript.extend(lines)
        if n % 50 == 0:
            print(f"[{n:4d}] confidence {confidence:.4f}  {lines[0][:40]}")
    print(len(transcript), "windows")
