"""Segment surface defects with a dilated convolutional network."""

import torch
from dataset import build_loader
from torch import nn

EPOCHS = 2
PLATES = 750
BATCH_SIZE = 3


def build_model(width=16):
    layers = [nn.Conv2d(1, width, 3, padding=1), nn.ReLU(inplace=True)]
    for dilation in (1, 2, 4):
        layers += [nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 1))


def dice_loss(logits, mask):
    probs = logits.sigmoid()
    return 1 - (2 * (probs * mask).sum() + 1) / (probs.sum() + mask.sum() + 1)


def main():
    torch.manual_seed(21)
    loader = build_loader(PLATES, BATCH_SIZE)
    net = build_model()
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-4, fused=True)
    criterion = nn.BCEWithLogitsLoss()

    for epoch in range(EPOCHS):
        for i, sample in enumerate(loader):
            logits = net(sample["image"])
            loss = criterion(logits, sample["mask"]) + dice_loss(logits, sample["mask"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if i % 50 == 0:
                print(f"epoch {epoch} [{i}/{len(loader)}] loss={loss.item():.4f}")


if __name__ == "__main__":
    main()
