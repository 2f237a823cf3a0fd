import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils import data


class SteelPlates(data.Dataset):
    """Scans of steel plates, each with one round defect and its mask."""

    def __init__(self, count, size=64, oversample=2):
        self.count = count
        self.size = size
        self.oversample = oversample

    def __len__(self):
        return self.count

    def scan(self, index):
        rng = np.random.default_rng(index)
        side = self.size * self.oversample
        yy, xx = np.mgrid[:side, :side] / side
        cy, cx = rng.uniform(0.2, 0.8, 2)
        mask = np.hypot(yy - cy, xx - cx) < rng.uniform(0.05, 0.2)
        return rng.normal(size=(side, side)) + 0.5 * mask, mask

    def __getitem__(self, index):
        image, mask = self.scan(index)
        windows = sliding_window_view(np.pad(image, 3, mode="reflect"), (7, 7))
        image = np.median(windows, axis=(2, 3))
        k = self.oversample
        return {
            "image": torch.tensor(image[None, ::k, ::k], dtype=torch.float32),
            "mask": torch.tensor(mask[None, ::k, ::k], dtype=torch.float32),
        }


def build_loader(count, batch_size):
    loader_args = {"batch_size": batch_size, "shuffle": True, "drop_last": True}
    return data.DataLoader(SteelPlates(count), **loader_args)
