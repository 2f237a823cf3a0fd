"""Fine-tune a small BERT to rate reviews."""

import argparse

import torch
from torch.optim import AdamW
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup, set_seed


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max_length", type=int, default=288)
    parser.add_argument("--per_device_train_batch_size", type=int, default=2)
    parser.add_argument("--learning_rate", type=float, default=2e-4)
    parser.add_argument("--num_train_epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=42)
    return parser.parse_args()


def load_reviews(n, max_length):
    labels = torch.randint(0, 5, (n,))
    input_ids = torch.randint(1, 4000, (n, max_length)) + 1000 * labels[:, None]
    lengths = torch.randint(max_length // 2, max_length + 1, (n, 1))
    attention_mask = (torch.arange(max_length) < lengths).long()
    return TensorDataset(input_ids * attention_mask, attention_mask, labels)


def main():
    args = parse_args()
    set_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    config = BertConfig(
        vocab_size=16000,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=8,
        intermediate_size=256,
        attention_probs_dropout_prob=0.0,
        num_labels=5,
        attn_implementation="eager",
    )
    model = BertForSequenceClassification(config)
    model.to(device)

    train_dataloader = DataLoader(
        load_reviews(600, args.max_length), batch_size=args.per_device_train_batch_size, shuffle=True
    )
    no_decay = ["bias", "LayerNorm.weight"]
    optimizer_grouped_parameters = [
        {
            "params": [p for n, p in model.named_parameters() if not any(nd in n for nd in no_decay)],
            "weight_decay": 0.01,
        },
        {
            "params": [p for n, p in model.named_parameters() if any(nd in n for nd in no_decay)],
            "weight_decay": 0.0,
        },
    ]
    optimizer = AdamW(optimizer_grouped_parameters, lr=args.learning_rate)
    lr_scheduler = get_linear_schedule_with_warmup(
        optimizer, 10, args.num_train_epochs * len(train_dataloader)
    )

    for epoch in range(args.num_train_epochs):
        model.train()
        total_loss = 0.0
        for batch in train_dataloader:
            input_ids, attention_mask, labels = (t.to(device) for t in batch)
            outputs = model(input_ids=input_ids, attention_mask=attention_mask, labels=labels)
            outputs.loss.backward()
            optimizer.step()
            lr_scheduler.step()
            optimizer.zero_grad()
            total_loss += outputs.loss.item()
        print(f"epoch {epoch}: train loss {total_loss / len(train_dataloader):.4f}")


if __name__ == "__main__":
    main()
