"""A small speech encoder: frames of features in, one label for each frame out."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        batch, frames, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(batch, frames, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        x = x + self.out(y.transpose(1, 2).reshape(batch, frames, width))
        return x + self.mlp(self.norm2(x))


class Encoder(nn.Module):
    def __init__(self, features: int = 40, width: int = 128, layers: int = 2, labels: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.blocks = nn.ModuleList(Block(width, heads=2) for _ in range(layers))
        self.head = nn.Linear(width, labels)

    def forward(self, frames: torch.Tensor, is_speech: torch.Tensor) -> torch.Tensor:
        x, mask = self.embed(frames), is_speech[:, None, None, :]  # no frame attends to padding
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)
