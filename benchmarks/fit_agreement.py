"""Our estimate of ten models' steps, beside what libtpu 0.0.17's finished compiles gave.

    python benchmarks/fit_agreement.py

With libtpu installed it also compiles each, early and to the end, which takes half an hour.
"""

import os
import tempfile

from advice_cases import PRELUDE, Case
from harness import row
from IPython.core.interactiveshell import InteractiveShell

from xla_magics.base.figures import GIB
from xla_magics.base.installation import has_libtpu
from xla_magics.base.targets import TARGETS
from xla_magics.fit.hlo import estimate
from xla_magics.fit.hlo.tpu_compiler.compiler import Compiler
from xla_magics.fit.process_limits import ProcessLimits
from xla_magics.fit.request import Request
from xla_magics.fit.run import open_judge

LLAMA = (
    "transformers.LlamaForCausalLM(transformers.LlamaConfig(hidden_size=2048, "
    "intermediate_size=5632, num_hidden_layers=1, num_attention_heads=16, use_cache=False, "
    "attn_implementation='eager'))"
)
T5 = "transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=1, {}))"
MIXER = "timm.models.MlpMixer(num_blocks=2, embed_dim=768)"
CASES = {
    "BERT": Case("BERT", "v5e-8", "bert(1024, 2, 1024)", "tokens(1024)", 32),
    "GPT-2": Case("GPT", "v3-8", "gpt(768, 1, 1024, 50257)", "tokens(1024)", 16),
    "Llama": Case("GPT", "v5e-8", LLAMA, "tokens(1024)", 16, autocast=True),
    "T5": Case("GPT", "v6e-8", T5.format("decoder_start_token_id=0"), "tokens(512)", 64),
    "ViT": Case("ViT", "v5e-8", "vit(512, 16, 768, 1)", "images(512)", 64),
    "MLP-Mixer": Case("ViT", "v3-8", MIXER, "images(224)", 512),
    "CNN": Case("CNN", "v5e-8", "cnn(64, 2)", "images(224)", 128, autocast=True),
    "ResNet-10": Case("CNN", "v5e-8", "timm.create_model('resnet10t')", "images(224)", 256),
    "ConvNeXt": Case("CNN", "v3-8", "timm.models.ConvNeXt(depths=[1] * 4)", "images(224)", 256),
    "U-Net": Case("U-Net", "v3-8", "UNet([32, 64], 'nearest')", "masks(256)", 64),
}
RECORDED_GIB = (10.81, 5.47, 5.72, 8.72, 8.56, 8.34, 3.18, 3.91, 5.81, 7.77)


def main():
    shell = InteractiveShell.instance()
    shell.run_cell(PRELUDE).raise_error()
    row("Model", "TPU", "Recorded", "Estimate", "Error", "Early", "Final")
    row(*["---"] * 7)
    for (name, case), recorded in zip(CASES.items(), RECORDED_GIB, strict=True):
        shell.user_ns["BATCH"] = case.batch
        target, budget = TARGETS[case.target], ProcessLimits(ram_limit=8 * GIB)
        with open_judge(shell, Request(case.cell, target), budget) as judge:
            judge.start()
            graph = max(judge.written.graphs, key=lambda graph: graph.unfused_bytes)
        ours, compiled = estimate.estimate(graph.hlo).memory.total / GIB, ["", ""]
        if has_libtpu():
            compiler = Compiler(target, target.cores, False, budget)
            sizes = (compiler.compile(graph.hlo, finish).memory.total for finish in (False, True))
            compiled = [f"{size / GIB:.2f}" for size in sizes]
        row(name, case.target, recorded, f"{ours:.2f}", f"{ours / recorded - 1:+.1%}", *compiled)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XLA_MAGICS_CACHE"] = cache
        main()
