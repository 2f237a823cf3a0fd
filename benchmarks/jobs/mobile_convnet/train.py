"""Train a small inverted-residual network to tell textures apart."""

import argparse
from functools import partial

import torch
from torch import Tensor, nn

Activation = partial(nn.SiLU, inplace=True)


def conv_bn_act(cin: int, cout: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(cin, cout, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(cout), Activation())


class MBConv(nn.Module):
    def __init__(self, cin: int, cout: int, stride: int, expand: int = 2) -> None:
        super().__init__()
        hidden = cin * expand
        self.skip = stride == 1 and cin == cout
        self.body = nn.Sequential(
            conv_bn_act(cin, hidden, 1),
            conv_bn_act(hidden, hidden, 3, stride, groups=hidden),
            nn.Conv2d(hidden, cout, 1, bias=False),
            nn.BatchNorm2d(cout),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.skip else self.body(x)


class TextureNet(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            conv_bn_act(3, 64, 3),
            nn.MaxPool2d(3, 2, 1),
            conv_bn_act(64, 16, 1),
            conv_bn_act(16, 48, 3),
            nn.MaxPool2d(3, 2, 1),
            MBConv(48, 48, 1),
            nn.AdaptiveAvgPool2d(1),
        )
        self.classifier = nn.Linear(48, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(torch.flatten(self.features(x), 1))


def train_one_epoch(model, swatches, optimizer, args) -> float:
    model.train()
    running = 0.0
    for _ in range(args.steps_per_epoch):
        target = torch.randint(len(swatches), (args.batch_size,))
        images = 0.2 * swatches[target] + torch.randn(args.batch_size, *swatches.shape[1:])
        images, target = images.to(args.device), target.to(args.device)
        loss = nn.functional.cross_entropy(model(images), target, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running += loss.item()
    return running / args.steps_per_epoch


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-b", "--batch-size", default=8, type=int)
    parser.add_argument("--epochs", default=5, type=int)
    parser.add_argument("--steps-per-epoch", default=100, type=int)
    parser.add_argument("--lr", default=0.003, type=float)
    args = parser.parse_args()

    torch.manual_seed(0)
    swatches = torch.randn(10, 3, 4, 4).repeat(1, 1, 16, 16)
    model = TextureNet(len(swatches)).to(args.device)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4, fused=True)
    for epoch in range(args.epochs):
        print(f"Epoch [{epoch}] loss {train_one_epoch(model, swatches, optimizer, args):.4f}")


if __name__ == "__main__":
    main()
