"""Synthetic spoken commands and their log-mel features."""

import math

import torch

SAMPLE_RATE = 16_000
N_FFT = 1024
HOP_LENGTH = 160
N_MELS = 80
N_COMMANDS = 12


def hz_to_mel(hz):
    return 2595.0 * math.log10(1.0 + hz / 700.0)


def mel_filters(sample_rate, n_fft, n_mels):
    freqs = torch.linspace(0, sample_rate / 2, n_fft // 2 + 1)
    mels = torch.linspace(0, hz_to_mel(sample_rate / 2), n_mels + 2)
    edges = 700.0 * (10 ** (mels / 2595.0) - 1.0)
    bank = torch.zeros(n_mels, len(freqs))
    for m in range(n_mels):
        rising = (freqs - edges[m]) / (edges[m + 1] - edges[m])
        falling = (edges[m + 2] - freqs) / (edges[m + 2] - edges[m + 1])
        bank[m] = torch.minimum(rising, falling).clamp(min=0)
    return bank


def log_mel(wave):
    spec = torch.stft(wave, N_FFT, HOP_LENGTH, window=torch.hann_window(N_FFT), return_complex=True)
    power = spec[:, :-1].abs() ** 2
    mel = mel_filters(SAMPLE_RATE, N_FFT, N_MELS) @ power
    return (mel.clamp(min=1e-10).log10() + 4.0) / 4.0


def record(n):
    """One second for each clip: a tone that depends on the command, in noise."""
    labels = torch.randint(N_COMMANDS, (n,))
    t = torch.arange(SAMPLE_RATE) / SAMPLE_RATE
    tones = torch.sin(2 * math.pi * (200.0 + 25.0 * labels[:, None]) * t)
    return 0.05 * tones + 0.3 * torch.randn(n, SAMPLE_RATE), labels
