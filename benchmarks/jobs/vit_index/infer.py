"""Index a photo collection by its ViT patch features, then look one patch up."""

import torch
import torch.nn.functional as F
import transformers as hf

NUM_PHOTOS = 1200
BATCH = 3
SIZE = 160

ENCODER = {
    "image_size": SIZE,
    "patch_size": 8,
    "hidden_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "intermediate_size": 192,
    "attn_implementation": "eager",
}


def photos():
    rng = torch.Generator().manual_seed(7)
    for _ in range(NUM_PHOTOS // BATCH):
        coarse = torch.rand(BATCH, 3, 20, 20, generator=rng)
        yield F.interpolate(coarse, size=SIZE, mode="bilinear")


class Indexer:
    def __init__(self):
        self.encoder = hf.ViTModel(hf.ViTConfig(**ENCODER), add_pooling_layer=False).eval()

    def describe(self, pixels):
        tokens = self.encoder(pixel_values=(pixels - 0.5) / 0.5).last_hidden_state
        patches = tokens[:, 1::4].flatten(0, 1)
        return F.normalize(patches, dim=-1).detach().cpu()

    def build(self, batches):
        bank = torch.empty(0, ENCODER["hidden_size"])
        for i, pixels in enumerate(batches, 1):
            feats = self.describe(pixels)
            bank = torch.cat((bank, feats), dim=0)
            if i % 50 == 0:
                print(f"{i * BATCH} photos indexed")
        return bank


if __name__ == "__main__":
    torch.manual_seed(0)
    index = Indexer().build(photos())
    scores, nearest = (index @ index[0]).topk(5)
    print("index", tuple(index.shape), "nearest", nearest.tolist(), f"mean score {scores.mean():.4f}")
