"""DDPM on 24x24 images of blobs."""

import torch
import torch.nn.functional as F
from torch.optim import Adam
from unet import Unet


class GaussianDiffusion:
    def __init__(self, timesteps):
        self.timesteps = timesteps
        self.alphas_cumprod = torch.cumprod(1 - torch.linspace(1e-4, 0.02, timesteps), dim=0)

    def p_losses(self, model, x_start):
        t = torch.randint(0, self.timesteps, (len(x_start),))
        noise = torch.randn_like(x_start)
        alpha = self.alphas_cumprod[t].view(-1, 1, 1, 1)
        return F.mse_loss(model(alpha.sqrt() * x_start + (1 - alpha).sqrt() * noise, t), noise)


def cycle(images, batch_size):
    while True:
        yield from images[torch.randperm(len(images))].split(batch_size)


def train(num_steps=500, batch_size=2, lr=4e-4, timesteps=1000, seed=9):
    torch.manual_seed(seed)
    blobs = F.interpolate(torch.randn(512, 1, 4, 4), size=24, mode="bicubic").tanh()
    data = cycle(blobs, batch_size)

    model = Unet(dim=32, timesteps=timesteps)
    diffusion = GaussianDiffusion(timesteps)
    opt = Adam(model.parameters(), lr=lr, betas=(0.9, 0.99))

    step = 0
    while step < num_steps:
        with torch.autograd.detect_anomaly():
            loss = diffusion.p_losses(model, next(data))
            loss.backward()
        opt.step()
        opt.zero_grad()
        step += 1
        if step % 50 == 0:
            print(f"{step}: {loss.item():.4f}")


if __name__ == "__main__":
    train()
