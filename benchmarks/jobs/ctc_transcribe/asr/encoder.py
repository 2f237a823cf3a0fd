import numpy as np
import torch as th
from torch import nn


def sinusoid_table(n_position, d_model):
    table = np.array(
        [[pos / 10000 ** (2 * (j // 2) / d_model) for j in range(d_model)] for pos in range(n_position)]
    )
    table[:, 0::2] = np.sin(table[:, 0::2])
    table[:, 1::2] = np.cos(table[:, 1::2])
    return th.from_numpy(table).float()


class MultiHeadedAttention(nn.Module):
    def __init__(self, n_feat, n_head, dropout_rate):
        super().__init__()
        self.h, self.d_k = n_head, n_feat // n_head
        self.linear_q = nn.Linear(n_feat, n_feat)
        self.linear_k = nn.Linear(n_feat, n_feat)
        self.linear_v = nn.Linear(n_feat, n_feat)
        self.linear_out = nn.Linear(n_feat, n_feat)
        self.dropout = nn.Dropout(dropout_rate)

    def _split(self, x):
        """(batch, time, feat) -> (batch * head, time, d_k)"""
        return x.unflatten(2, (self.h, self.d_k)).transpose(1, 2).flatten(0, 1)

    def forward(self, x):
        query = self._split(self.linear_q(x))
        key = self._split(self.linear_k(x))
        value = self._split(self.linear_v(x))
        energy = th.bmm(query, key.transpose(1, 2)) * self.d_k**-0.5
        p_attn = self.dropout(th.softmax(energy, dim=2))
        context = th.bmm(p_attn, value)
        return self.linear_out(context.unflatten(0, (-1, self.h)).transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self, size, n_head, dropout_rate):
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.self_attn = MultiHeadedAttention(size, n_head, dropout_rate)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size)
        )

    def forward(self, x):
        x = x + self.self_attn(self.norm(x))
        return x + self.feed_forward(x)


class Recogniser(nn.Module):
    def __init__(self, n_mels, n_tokens, size=128, n_head=4, n_layers=4, dropout_rate=0.1):
        super().__init__()
        self.size = size
        self.subsample = nn.Conv1d(n_mels, size, kernel_size=4, stride=2, padding=1)
        self.layers = nn.ModuleList(EncoderLayer(size, n_head, dropout_rate) for _ in range(n_layers))
        self.ctc = nn.Linear(size, n_tokens)

    def forward(self, feats):
        x = self.subsample(feats).relu().transpose(1, 2).contiguous()
        x = x + sinusoid_table(x.size(1), self.size).to(x.device)
        for layer in self.layers:
            x = layer(x)
        return self.ctc(x).log_softmax(-1)
