"""Fine-tunes on clips of varying length. It needs CUDA, or `flopsan analyze train.py --virtual-gpu`."""

import argparse

import torch
import torch.nn.functional as F
from model import Encoder
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

PADDING = -100


def collate(clips: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Pads to the longest clip of the batch."""
    labels = [clip[:, :32].argmax(-1) for clip in clips]
    return pad_sequence(clips, batch_first=True), pad_sequence(labels, True, PADDING)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--clips", type=int, default=1600)
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args()

    torch.manual_seed(0)
    clips = [torch.randn(length, 40) for length in torch.randint(16, 128, (args.clips,)).tolist()]
    loader = DataLoader(clips, args.batch_size, shuffle=True, collate_fn=collate, pin_memory=True)
    model = Encoder().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    for step, (frames, labels) in enumerate(loader):
        frames, labels = frames.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        with torch.autocast("cuda", dtype=torch.bfloat16):
            logits = model(frames, labels != PADDING)
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=PADDING)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
