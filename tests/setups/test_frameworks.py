"""Jobs whose loop is a library's. A finding lands on what the user can edit."""

import sys

import pytest

from flopsan import api

pytestmark = pytest.mark.slow

TRAINER = """
import time, torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

class Reviews(torch.utils.data.Dataset):
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        time.sleep({sleep_s}){in_data}
        return {{"input_ids": torch.arange({length}) * index % 100, "labels": index % 2}}

sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=8, vocab_size={words})
config = BertConfig(**sizes, attention_probs_dropout_prob=0.0{attention}){in_model}
model = BertForSequenceClassification(config)
arguments = TrainingArguments("out", per_device_train_batch_size=2, report_to=[], optim="adamw_torch"){in_arguments}
Trainer(model, arguments, train_dataset=Reviews()).train()
"""
USUAL = {
    "sleep_s": 0,
    "length": 4,
    "words": 100,
    "attention": "",
    "in_data": "",
    "in_model": "",
    "in_arguments": "",
}
HERE = "  # here"
LIGHTNING = """
import lightning, torch

class Deep(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(30)))

    def training_step(self, batch):
        loss = self.layers(batch[0]).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(4096, 8)), 4)
trainer = lightning.Trainer(max_epochs=9, accumulate_grad_batches=2, detect_anomaly=True)  # here
trainer.fit(Deep(), loader)
"""
ACCELERATE = """
import gc, torch
from accelerate import Accelerator

accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), torch.nn.Linear(8, 1)
loader = torch.utils.data.DataLoader(torch.randn(9999, 8), 4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
gc.freeze()
kept = [[] for _ in range(900_000)]
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    gc.collect()  # here
"""
HYDRA = """
import gc, hydra, torch

@hydra.main(config_path="conf", config_name="job", version_base=None)
def main(config):
    model = torch.nn.Linear(config.width, 1).requires_grad_(False)
    open("started", "w").close()
    for _ in range(9999):
        model(torch.ones(config.width))
        gc.collect()  # here

main()
"""


def optimized(project, rule, *command):
    """The lines that the loop adds."""
    result = api.optimize(None, command or ["train.py"], steps=6, select=[rule], cwd=project.folder)
    assert result.patch, result.candidates
    return result.patch.read_text()


@pytest.mark.parametrize(
    ("rule", "planted", "option"),
    [
        ("unfused-optimizer", {"words": 200_000, "in_arguments": HERE}, 'optim="adamw_torch_fused"'),
        ("input-bound", {"sleep_s": 0.03, "in_data": HERE}, "dataloader_num_workers="),
        (
            "manual-attention",
            {"length": 512, "attention": ', attn_implementation="eager"', "in_model": HERE},
            '"sdpa"',
        ),
    ],
)
def test_the_trainer(project, analyze, rule, planted, option):
    pytest.importorskip("accelerate")
    analyze(TRAINER.format(**USUAL | planted), rule)
    assert (
        option
        in api.fix(
            finding=next(each.id for each in analyze.result.findings if each.rule == rule), cwd=project.folder
        ).diff.decode()
    )
    if rule == "unfused-optimizer":
        assert option in optimized(project, rule)
    assert not (project.folder / "out").exists()


def test_lightning(project, analyze):
    pytest.importorskip("lightning")
    analyze(LIGHTNING, "debug-mode")
    assert "detect_anomaly=True" not in optimized(project, "debug-mode").partition("\n+trainer")[2]
    assert not (project.folder / "lightning_logs").exists()


def test_accelerate_on_two_ranks(project, analyze, torchrun):
    pytest.importorskip("accelerate")
    analyze(ACCELERATE, "collector-in-loop", *torchrun(2))
    assert analyze.result.summary.ranks == (0, 1)


def test_accelerate_launch(project, analyze):
    pytest.importorskip("accelerate")
    command = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "train.py"]
    analyze(ACCELERATE, "collector-in-loop", *command)
    assert "-    gc.collect()" in optimized(project, "collector-in-loop", *command)


def test_hydra_which_changes_directory(project, analyze):
    pytest.importorskip("hydra")
    project.write("conf/job.yaml", "width: 8\nhydra:\n  job:\n    chdir: true\n")
    analyze(HYDRA, "collector-in-loop", "train.py", "width=4")
    assert "-        gc.collect()" in optimized(project, "collector-in-loop", "train.py", "width=4")
    assert not (project.folder / "outputs").exists()
