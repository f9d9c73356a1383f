"""Whole notebooks whose training cell does not fit. Each has the data for two updates.

The advised cell must really run, and XLA's CPU device takes up to four times the memory that a TPU
would. So the models are narrow, and a core has a quarter of a v2's HBM. Under `--spmd` the host
holds all 8 cores, so each has an eighth of that.
"""

from typing import NamedTuple

PRELUDE = """
import argparse, timm, transformers
import lightning as L
from accelerate import Accelerator
from xla_magics.base.targets import TARGETS, Target

for name, share in ("v2-small", 4), ("v2-tiny", 32):
    TARGETS[name] = Target(name, 8, TARGETS["v2-8"].capacity_bytes // share, "", "")

def bert(length):
    return transformers.BertForSequenceClassification(transformers.BertConfig(
        vocab_size=1000, hidden_size=64, num_hidden_layers=2, num_attention_heads=8,
        intermediate_size=128, max_position_embeddings=length, attn_implementation="eager"))

def gpt(length, vocabulary=1000):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(
        vocab_size=vocabulary, n_embd=32, n_layer=2, n_head=4, n_positions=length,
        bos_token_id=0, eos_token_id=0, use_cache=False, attn_implementation="eager"))

def vit(size):
    return timm.models.VisionTransformer(
        size, 8, num_classes=5, embed_dim=64, depth=2, num_heads=8)

def conv(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), nn.SiLU())

class Rows(Dataset):
    def __init__(self, count, make):
        self.count, self.make = count, make
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        return self.make()

def tokens(length):
    return torch.randint(1000, (length,))
"""


class Case(NamedTuple):
    """A notebook, and a cell of it that runs out of memory, on which to try the advice."""

    name: str
    batch: int  # that fails, times the cell's own accumulation
    notebook: str
    cell: str


CASES = [
    Case(
        "BERT, a CFG class, the loop in a function",
        32,
        """
class CFG:
    BATCH_SIZE = 32
    VALID_BATCH_SIZE = 4
    MAX_LEN = 1024

def train_fn(model, loader, optimizer):
    for ids, label in pl.MpDeviceLoader(loader, device):
        optimizer.zero_grad()
        model(ids, labels=label).loss.backward()
        xm.optimizer_step(optimizer)

def run(cfg):
    data = Rows(128, lambda: (tokens(cfg.MAX_LEN), 1))
    sampler = DistributedSampler(data, world_size, rank)
    model = bert(1024).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    train_fn(model, DataLoader(data, batch_size=cfg.BATCH_SIZE, sampler=sampler), optimizer)
""",
        "%%tpu_step --cores 2 --tpu v2-small\nrun(CFG)",
    ),
    Case(
        "timm's ViT, a loader built in the notebook",
        24,
        """
BATCH_SIZE, IMG_SIZE = 24, 256
train_data = Rows(48, lambda: (torch.rand(3, IMG_SIZE, IMG_SIZE), 1))
train_loader = DataLoader(
    train_data, batch_size=BATCH_SIZE, shuffle=True, drop_last=True
)
""",
        """%%tpu_step --cores 1 --tpu v2-small
model = vit(IMG_SIZE).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for images, labels in pl.MpDeviceLoader(train_loader, device):
    loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
    loss.backward()
    xm.optimizer_step(optimizer)
    optimizer.zero_grad()""",
    ),
    Case(
        "timm's ResNet, a FLAGS dict",
        1024,
        """
FLAGS = {"batch_size": 1024, "size": 128}
def make_model():
    return timm.create_model("test_resnet", num_classes=5, channels=(8, 8, 8, 8))
""",
        """%%tpu_step --cores 1 --tpu v2-small
data = Rows(2048, lambda: (torch.rand(3, FLAGS["size"], FLAGS["size"]), 1))
loader = DataLoader(data, FLAGS["batch_size"])
model = make_model().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for x, y in loader:
    optimizer.zero_grad()
    nn.CrossEntropyLoss()(model(x.to(device)), y.to(device)).backward()
    xm.optimizer_step(optimizer, barrier=True)""",
    ),
    Case(
        "Lightning",
        24,
        """
class Config:
    batch_size = 24

class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = vit(256)
    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
    def train_dataloader(self):
        return DataLoader(Rows(48, lambda: (torch.rand(3, 256, 256), 1)), Config.batch_size)
""",
        """%%tpu_step --cores 1 --tpu v2-small
model = Classifier()
trainer = L.Trainer(
    accelerator="tpu", max_epochs=1, logger=False, enable_checkpointing=False
)
trainer.fit(model)""",
    ),
    Case(
        "transformers' Trainer, with a number for its batch",
        64,
        """
from transformers import Trainer, TrainingArguments
data = Rows(128, lambda: {"input_ids": tokens(640), "labels": 1})
""",
        """%%tpu_step --cores 1 --tpu v2-small
args = TrainingArguments("out", per_device_train_batch_size=64, num_train_epochs=1, report_to=[])
Trainer(bert(640), args, train_dataset=data).train();""",
    ),
    Case(
        "`--spmd`, with sharded inputs",
        16384,
        """
import torch_xla.distributed.spmd as xs
GLOBAL_BATCH = 16384
def make_model():
    blocks = [nn.Sequential(nn.Conv2d(1, 1, 1), nn.SiLU()) for _ in range(16)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
""",
        """%%tpu_step --cores 8 --spmd --tpu v2-tiny
model = make_model().to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(Rows(32768, lambda: torch.rand(1, 36, 36)), GLOBAL_BATCH)
for x in loader:
    x = x.to(device)
    xs.mark_sharding(x, mesh, ("data", None, None, None))
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    torch_xla.sync()""",
    ),
    Case(
        "a loop that already accumulates",
        128,
        """
class CFG:
    batch_size, accum_steps = 64, 2
""",
        """%%tpu_step --cores 1 --tpu v2-small
model = bert(640).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(Rows(256, lambda: (tokens(640), 0)), batch_size=CFG.batch_size)
for step, (ids, label) in enumerate(pl.MpDeviceLoader(loader, device)):
    (model(ids, labels=label).loss / CFG.accum_steps).backward()
    if (step + 1) % CFG.accum_steps == 0:
        xm.optimizer_step(optimizer)
        optimizer.zero_grad()""",
    ),
    Case(
        "a number inside a function of the notebook",
        48,
        """
def get_loader():
    data = Rows(96, lambda: tokens(96))
    return DataLoader(data, batch_size=48, shuffle=True)
""",
        """%%tpu_step --cores 1 --tpu v2-small
model = gpt(96, 150000).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for ids in pl.MpDeviceLoader(get_loader(), device):
    optimizer.zero_grad()
    model(ids, labels=ids).loss.backward()
    xm.optimizer_step(optimizer)""",
    ),
    Case(
        "segmentation, with a validation",
        32,
        """
class CFG:
    train_bs, valid_bs, size = 32, 2, 384

def make_loader(count, batch):
    x, y = torch.rand(3, CFG.size, CFG.size), torch.ones(1, CFG.size, CFG.size)
    return DataLoader(Rows(count, lambda: (x, y)), batch)

@torch.no_grad()
def validate(model):
    for x, y in pl.MpDeviceLoader(make_loader(4, CFG.valid_bs), device):
        print(F.binary_cross_entropy_with_logits(model(x), y).item())
""",
        """%%tpu_step --cores 1 --tpu v2-small
model = nn.Sequential(nn.Conv2d(3, 64, 2, 2), nn.SiLU(), conv(64, 64), conv(64, 64),
                      nn.Conv2d(64, 4, 1), nn.PixelShuffle(2)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for x, y in pl.MpDeviceLoader(make_loader(64, CFG.train_bs), device):
    optimizer.zero_grad()
    F.binary_cross_entropy_with_logits(model(x), y).backward()
    xm.optimizer_step(optimizer)
validate(model.eval())""",
    ),
    Case(
        "GPT-2 with `--bf16`, a scheduler and clipping",
        128,
        "args = argparse.Namespace(bs=128, block_size=512, lr=1e-4)",
        """%%tpu_step --cores 1 --tpu v2-small --bf16
model = gpt(args.block_size).to(device)
loader = DataLoader(Rows(256, lambda: tokens(args.block_size)), batch_size=args.bs)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, len(loader))
for ids in pl.MpDeviceLoader(loader, device):
    model(ids, labels=ids).loss.backward()
    xm.reduce_gradients(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()""",
    ),
    Case(
        "two folds, with the settings in the cell",
        50,
        "",
        """%%tpu_step --cores 1 --tpu v2-small
config = {"batch": 50, "folds": 2}
for fold in range(config["folds"]):
    model = vit(256).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(Rows(50, lambda: (torch.rand(3, 256, 256), 1)), config["batch"])
    for x, y in pl.MpDeviceLoader(loader, device):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        xm.optimizer_step(optimizer)""",
    ),
    Case(
        "Accelerate",
        64,
        """
class CFG:
    batch_size = 64
    grad_accum = 1
""",
        """%%tpu_step --cores 1 --tpu v2-small
accelerator = Accelerator(gradient_accumulation_steps=CFG.grad_accum)
model = bert(640)
loader = DataLoader(Rows(128, lambda: (tokens(640), 1)), batch_size=CFG.batch_size)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for ids, label in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(ids, labels=label).loss)
        optimizer.step()
        optimizer.zero_grad()""",
    ),
]
