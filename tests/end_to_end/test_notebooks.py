"""The demo notebooks run in a real kernel, and show what they say they show.

With SAVE_DEMOS=1, each that runs whole is saved with its new outputs. Otherwise a tiny model
stands for the one from the hub.
"""

import itertools
import os
import re

import nbclient
import nbformat
import pytest
from pages import ROOT

DEMOS = ROOT / "demo_notebooks"
NAMES = sorted(path.stem for path in DEMOS.glob("*.ipynb"))
HUB_MODEL = '"HuggingFaceTB/SmolLM2-135M-Instruct"'
WIDGET = "application/vnd.jupyter.widget-view+json"

# Patterns for what each one prints or displays, in order.
SHOWN = {
    "quickstart": [
        r"(?s)core 0.*core 7.*host RAM",
        r"8 cores \(CPU rehearsal\).*88 steps",
        r"(?s)Fits on a v5e-8.*\(estimate\).*Memory peaks.*Roughly.*loader, 11 steps",
        r"Test accuracy: (9[5-9]|100)\.",
        r"On the cores: (9[5-9]|100)\.",
        r"recorded message",
        r"(?s)24\.6 GiB.*batch.*accumulate.*bfloat16",
    ],
    "lightning_batch_is_per_core": [
        r"(?s)Does not fit.*accumulate_grad_batches.*per core",
        r"Fits on a v5e-8",
        r"8 cores \(CPU rehearsal\).*5 steps",
    ],
    "slow_input_and_host_ram": [r"\[input_bound\]", r"(?s)cores are stopped(?!.*input_bound)"],
    "xlmr_padding_buckets": [
        r"(?s)\[recompiling\].*up to the next of(?!.*recompiling)",
        r"From \d+ compilations to [1-4]\n",
    ],
    "large_images_on_v3": [
        r"Does not fit on a v3-8",
        r"(?s)bfloat16 autocast.*CFG\.batch_size = \d+.*ACCUMULATE = \d",
        r"Fits on a v3-8",
    ],
    "lora_fine_tune": [
        r"(?s)Fits on a v5e-8, sharded\n.*Weights 1\.7\d GiB",
        r"(?s)Sharded over 8 cores.*30 steps(?!.*Fix:)",
        r"The saved adapter agrees, on the CPU: True",
    ],
    "a_long_run": [
        r"(?s)training .*step \d+ · .*loss .*Saved ckpt at step.*is not finished",
        r"(?s)Resumed ckpt from step.*The same weights, bit for bit: True",
        r"Test accuracy: (8[5-9]|9)",
    ],
    "k_folds_and_submission": [
        r"(?s)\[cores_diverged\](?!.*cores_diverged)",
        r"\[rank 4\] accuracy 9",
        r"Out-of-fold accuracy: 9[5-9]",
    ],
}


@pytest.mark.parametrize("name", NAMES)
def test_the_saved_demo_can_be_read_without_running_it(name):
    text = (DEMOS / f"{name}.ipynb").read_text()
    check_outputs(name, nbformat.reads(text, as_version=4))
    assert WIDGET not in text and "site-packages" not in text


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", NAMES)
def test_demo(name, tmp_path):
    notebook = nbformat.read(DEMOS / f"{name}.ipynb", as_version=4)
    options = {"record_timing": False, "store_widget_state": False, "coalesce_streams": True}
    for cell in notebook.cells:
        if HUB_MODEL in cell.source and not os.environ.get("SAVE_DEMOS"):
            save_tiny_model(tmp_path / "tiny", words_from=cell.source)
            cell.source = cell.source.replace(HUB_MODEL, '"tiny"')
    starts = [n for n, c in enumerate(notebook.cells) if "new-kernel" in c.metadata.get("tags", ())]
    for first, end in itertools.pairwise([0, *starts, None]):
        part = nbformat.from_dict(notebook)
        part.cells = notebook.cells[first:end]
        nbclient.execute(part, cwd=tmp_path, **options)
    check_outputs(name, notebook)
    if name == "k_folds_and_submission":
        assert len((tmp_path / "submission.csv").read_text().splitlines()) == 1 + 297
    if os.environ.get("SAVE_DEMOS"):
        nbformat.write(notebook, DEMOS / f"{name}.ipynb")


def save_tiny_model(folder, words_from):
    import tokenizers
    import transformers

    words = ["<pad>", "->", *sorted(set(re.findall(r"\w+", words_from)))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(words, itertools.count())))
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    fast.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def check_outputs(name, notebook):
    outputs = outputs_of(notebook)
    text = "\n".join(each.get("text") or each.data.get("text/plain", "") for each in outputs)
    check_order(SHOWN[name], text)
    if name == "quickstart":
        assert "image/png" in outputs[1].data
    if name == "lora_fine_tune":
        first, last = map(float, re.search(r"loss went from (\S+) to (\S+)", text).groups())
        assert last < first - 0.1


def check_order(patterns, text):
    print(text)
    position = 0
    for pattern in patterns:
        found = re.compile(pattern).search(text, position)
        assert found, pattern
        position = found.start()
