"""Training cells that do not fit, some to tune the advice on and others to score it.

Compile time grows with depth and memory does not need it, so the models are shallow and wide, or
take large inputs.
"""

from dataclasses import dataclass

PRELUDE = """
import timm
import torch
import torch.nn.functional as F
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import transformers
from torch import nn


def images(size):
    return torch.zeros(3, size, size), 0


def masks(size):
    return torch.zeros(3, size, size), torch.zeros(1, size, size)


def tokens(length):
    return torch.ones(length, dtype=torch.long), 0


def convolutions(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self, widths, mode):
        super().__init__()
        self.mode = mode
        self.down = nn.ModuleList(map(convolutions, [3, *widths], widths))
        self.up = nn.ModuleList(convolutions(a + b, a) for a, b in zip(widths, widths[1:]))
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for block, skip in zip(self.up[::-1], skips[-2::-1]):
            x = block(torch.cat([F.interpolate(x, scale_factor=2, mode=self.mode), skip], 1))
        return self.head(x)


def cnn(width, depth):
    stem = convolutions(3, width)
    blocks = [convolutions(width, width) for _ in range(depth)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]
    return nn.Sequential(stem, *blocks, *head)


def vit(size, patch, width, depth):
    return timm.models.VisionTransformer(
        size, patch, embed_dim=width, depth=depth, num_heads=width // 64
    )


def bert(width, depth, length, vocabulary=30522):
    config = transformers.BertConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
        max_position_embeddings=length,
        attn_implementation="eager",
    )
    return transformers.BertForSequenceClassification(config)


def gpt(width, depth, length, vocabulary):
    config = transformers.GPT2Config(
        vocab_size=vocabulary,
        n_embd=width,
        n_layer=depth,
        n_head=width // 64,
        n_positions=length,
        use_cache=False,
        attn_implementation="eager",
    )
    return transformers.GPT2LMHeadModel(config)
"""

_CELL = """\
model = {model}.to(device).train()
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader([{sample}] * 100 * BATCH, BATCH)
for x, y in pl.MpDeviceLoader(loader, device, device_prefetch_size=1):
    optimizer.zero_grad()
    with torch.autocast("xla", dtype=torch.bfloat16, enabled={autocast}):
        loss = {loss}
    loss.backward()
    xm.optimizer_step(optimizer)
"""

_LOSSES = {
    "CNN": "F.cross_entropy(model(x), y)",
    "ViT": "F.cross_entropy(model(x), y)",
    "BERT": "model(x, labels=y).loss",
    "GPT": "model(x, labels=x).loss",
    "U-Net": "F.binary_cross_entropy_with_logits(model(x), y)",
}


@dataclass(frozen=True)
class Case:
    """A model and a TPU, with a batch from which to search for one that runs out of memory."""

    family: str
    target: str
    model: str
    sample: str
    batch: int  # doubled until the compiler refuses it
    autocast: bool = False

    @property
    def cell(self) -> str:
        return _CELL.format(loss=_LOSSES[self.family], **vars(self))


TUNE = [
    Case("ViT", "v3-8", "vit(512, 16, 768, 3)", "images(512)", 128),
    Case("BERT", "v5e-8", "bert(1024, 3, 1024)", "tokens(1024)", 64),
    Case("GPT", "v3-8", "gpt(768, 2, 1024, 50257)", "tokens(1024)", 64),
    Case("CNN", "v5e-8", "cnn(32, 4)", "images(512)", 128),
    Case("U-Net", "v5e-8", "UNet([16, 32], 'nearest')", "masks(512)", 256),
    Case("BERT", "v3-8", "bert(1536, 2, 512, 250002)", "tokens(512)", 128),
    Case("BERT", "v3-8", "bert(768, 4, 512)", "tokens(512)", 256),
    Case("GPT", "v5e-8", "gpt(1024, 2, 512, 128256)", "tokens(512)", 48),
    Case("CNN", "v3-8", "cnn(48, 4)", "images(384)", 256, autocast=True),
    Case("ViT", "v5e-8", "vit(640, 16, 1024, 2)", "images(640)", 96),
    Case("U-Net", "v3-8", "UNet([16, 32], 'bilinear')", "masks(768)", 128),
    Case("GPT", "v3-8", "gpt(1536, 3, 1024, 50257)", "tokens(1024)", 32),
]

# A case that has influenced the estimates moves to TUNE, and a new one takes its place.
HELD_OUT = [
    Case("BERT", "v5e-8", "bert(768, 2, 2048)", "tokens(2048)", 64),
    Case("CNN", "v5e-8", "cnn(64, 3)", "images(448)", 192),
    Case("GPT", "v5e-8", "gpt(768, 2, 2048, 32000)", "tokens(2048)", 32),
    Case("U-Net", "v3-8", "UNet([32, 64], 'nearest')", "masks(512)", 128),
    Case("ViT", "v3-8", "vit(448, 14, 1024, 2)", "images(448)", 192),
]
