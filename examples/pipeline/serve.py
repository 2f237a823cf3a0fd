"""Serves requests one after another. It needs CUDA, or `flopsan analyze serve.py --virtual-gpu`."""

import argparse

import torch
from pipeline import Pipeline


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args()

    torch.manual_seed(0)
    pipeline = Pipeline()
    for request in range(args.requests):
        tokens = torch.randint(1000, (args.batch_size, 16), device="cuda")
        images = pipeline(tokens)
        if request % 50 == 0:
            print(f"request {request}: brightness {images.mean().item():.6f}")


if __name__ == "__main__":
    main()
