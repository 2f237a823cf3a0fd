import torch
import torch.nn.functional as F
from torch import einsum, nn


class ResBlock(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm1, self.norm2 = nn.GroupNorm(8, dim), nn.GroupNorm(8, dim)
        self.conv1, self.conv2 = nn.Conv2d(dim, dim, 3, padding=1), nn.Conv2d(dim, dim, 3, padding=1)
        self.to_shift = nn.Linear(dim, dim)

    def forward(self, x, temb):
        h = self.conv1(F.silu(self.norm1(x))) + self.to_shift(temb)[..., None, None]
        return x + self.conv2(F.silu(self.norm2(h)))


class Attention(nn.Module):
    def __init__(self, dim, heads=2, dim_head=16):
        super().__init__()
        self.heads = heads
        self.scale = dim_head**-0.5
        self.norm = nn.LayerNorm(dim)
        self.to_qkv = nn.Linear(dim, heads * dim_head * 3, bias=False)
        self.to_out = nn.Linear(heads * dim_head, dim)

    def forward(self, x):
        b, c, h, w = x.shape
        qkv = self.to_qkv(self.norm(x.flatten(2).mT)).chunk(3, dim=-1)
        q, k, v = (t.reshape(b, h * w, self.heads, -1).transpose(1, 2) for t in qkv)

        sim = einsum("b h i d, b h j d -> b h i j", q, k) * self.scale
        attn = sim.softmax(dim=-1)
        out = einsum("b h i j, b h j d -> b h i d", attn, v)

        out = self.to_out(out.transpose(1, 2).reshape(b, h * w, -1))
        return x + out.mT.reshape(b, c, h, w)


class Unet(nn.Module):
    def __init__(self, dim, timesteps):
        super().__init__()
        self.time_emb = nn.Embedding(timesteps, dim)
        self.init_conv = nn.Conv2d(1, dim, 3, padding=1)
        self.down, self.mid, self.up = ResBlock(dim), ResBlock(dim), ResBlock(dim)
        self.attn = Attention(dim)
        self.final_conv = nn.Conv2d(dim * 2, 1, 1)

    def forward(self, x, t):
        temb = self.time_emb(t)
        skip = self.attn(self.down(self.init_conv(x), temb))
        x = self.mid(F.avg_pool2d(skip, 2), temb)
        x = self.up(F.interpolate(x, scale_factor=2), temb)
        return self.final_conv(torch.cat((x, skip), dim=1))
