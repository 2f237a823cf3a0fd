"""A text-to-image pipeline that keeps its large decoder off the GPU between requests."""

import torch
from torch import nn


class Denoiser(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Embedding(1000, width)
        self.net = nn.Sequential(nn.Linear(2 * width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, tokens: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
        prompt = self.embed(tokens).mean(1)
        for _ in range(4):
            latents = latents - 0.25 * self.net(torch.cat([latents, prompt], -1))
        return latents


class Decoder(nn.Module):
    def __init__(self, width: int = 64, hidden: int = 1024, side: int = 16) -> None:
        super().__init__()
        blocks = [nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, hidden), nn.SiLU()) for _ in range(4)]
        self.net = nn.Sequential(nn.Linear(width, hidden), *blocks, nn.Linear(hidden, 3 * side * side))
        self.side = side

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return self.net(latents).sigmoid().view(-1, 3, self.side, self.side)


class Pipeline:
    def __init__(self) -> None:
        self.denoiser = Denoiser().to("cuda").eval()
        self.decoder = Decoder().eval().requires_grad_(False)

    @torch.no_grad()
    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        latents = self.denoiser(tokens, torch.randn(len(tokens), 64, device="cuda"))
        self.decoder.to("cuda")
        images = self.decoder(latents)
        self.decoder.to("cpu")
        return images
