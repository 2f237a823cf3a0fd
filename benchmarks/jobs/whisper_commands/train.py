"""Train a Whisper encoder to recognise spoken commands."""

import copy
import logging

import audio
import torch
from transformers import WhisperConfig, WhisperForAudioClassification

log = logging.getLogger("commands")


class Trainer:
    def __init__(self, model, lr=5e-4, batch_size=12):
        self.model = model
        self.batch_size = batch_size
        self.opt = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
        self.best_loss = float("inf")
        self.best_weights = None

    def train_step(self, waves, labels):
        features = torch.stack([audio.log_mel(w) for w in waves])
        loss = self.model(input_features=features, labels=labels).loss
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()
        return loss.item()

    def fit(self, waves, labels, steps):
        self.model.train()
        for step in range(1, steps + 1):
            picked = torch.randint(len(waves), (self.batch_size,))
            snapshot = copy.deepcopy(self.model)
            loss = self.train_step(waves[picked], labels[picked])
            if step % 50 == 0:
                log.info("step %d loss %.4f", step, loss)
                if loss < self.best_loss:
                    self.best_loss, self.best_weights = loss, snapshot.state_dict()
        self.model.load_state_dict(self.best_weights)


def main():
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.manual_seed(3)
    config = WhisperConfig(
        num_mel_bins=audio.N_MELS,
        d_model=96,
        encoder_layers=3,
        encoder_attention_heads=4,
        encoder_ffn_dim=192,
        max_source_positions=50,
        num_labels=audio.N_COMMANDS,
    )
    trainer = Trainer(WhisperForAudioClassification(config))
    trainer.fit(*audio.record(360), steps=500)
    log.info("best loss %.4f", trainer.best_loss)


if __name__ == "__main__":
    main()
