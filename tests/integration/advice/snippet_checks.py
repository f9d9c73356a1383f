"""Run advice on real torch_xla. Imported only by a worker process, which owns the device."""

import copy
import os

import numpy as np
import torch
import torch_xla
from torch import nn


def notebook(samples=32, batch=8, on_xla=True):
    """The names that snippets expect."""
    torch.manual_seed(0)
    device = torch_xla.device() if on_xla else torch.device("cpu")
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3))
    model = nn.Sequential(*blocks).to(device)
    dataset = torch.utils.data.TensorDataset(torch.randn(samples, 16), torch.randn(samples, 16))
    x, y = (tensor.to(device) for tensor in dataset[:batch])
    return {
        "BATCH": batch,
        "device": device,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.5),
        "dataset": dataset,
        "loader": torch.utils.data.DataLoader(dataset, batch),
        "loss_fn": nn.functional.mse_loss,
        "x": x,
        "y": y,
        "loss": nn.functional.mse_loss(model(x), y),
    }


def _tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"a": 0, "pad": 1}, unk_token="a"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")


def _assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one.cpu(), other.cpu(), atol=1e-6, rtol=1e-5)


def runs_and_the_model_still_trains(code, folder, on_xla):
    os.chdir(folder)
    np.save("data.npy", np.zeros(4))
    names = notebook(on_xla=on_xla)
    if "tokenizer" in code:
        names.update(tokenizer=_tokenizer(), texts=["a"])
    if "MpModelWrapper" in code:
        names["model"].cpu()
    untrained = _loss(names)
    try:
        exec(code, names)
        if "for " in code and "step(" in code:
            assert _loss(names) < untrained, "its own loop learnt nothing"
        if "create the optimizer afterwards" in code:
            names["optimizer"] = torch.optim.SGD(names["model"].parameters(), lr=0.5)
        before = _loss(names)
        for _ in range(4):
            names["optimizer"].zero_grad()
            _loss(names, backward=True)
            names["optimizer"].step()
            torch_xla.sync()
        assert _loss(names) < before, "the model no longer learns"
    finally:
        if "accelerate" in code or "TrainingArguments" in code:
            from accelerate.state import AcceleratorState, GradientState

            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def _loss(names, backward=False):
    weight = next(names["model"].parameters())
    x, y = (tensor.to(weight.device) for tensor in names["dataset"].tensors)
    loss = nn.functional.mse_loss(names["model"](x.to(weight.dtype)).float(), y)
    if backward:
        loss.backward()
    return loss.item()


def accumulation_gives_the_large_batch(code, batch, micro_batch):
    import torch_xla.debug.metrics as metrics

    samples = 2 * batch + micro_batch  # the last update has one micro-batch
    names = notebook(samples, micro_batch)
    reference = copy.deepcopy(names["model"]).cpu()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.5)
    for x, y in torch.utils.data.DataLoader(names["dataset"], batch):
        optimizer.zero_grad()
        names["loss_fn"](reference(x), y).backward()
        optimizer.step()
    metrics.clear_all()
    exec(code, names)
    assert metrics.counter_value("MarkStep") == samples // micro_batch
    _assert_same(names["model"].parameters(), reference.parameters())


def checkpointing_recomputes_the_same_gradients(code, architecture):
    names = notebook()
    model, inputs = names["model"], names["x"]
    if architecture == "gpt2":
        from transformers import GPT2Config, GPT2Model

        config = GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=9, n_positions=8)
        model = names["model"] = GPT2Model(config).to(names["device"]).eval()
        inputs = torch.randint(9, (2, 8)).to(names["device"])

    def gradients():
        model.zero_grad()
        model(inputs)[0].sin().sum().backward()
        graph = torch_xla._XLAC._get_xla_tensors_hlo([p.grad for p in model.parameters()])
        torch_xla.sync()
        return [p.grad.cpu() for p in model.parameters()], "opt-barrier" in graph

    plain, had_barrier = gradients()
    exec(code, names)
    recomputed, has_barrier = gradients()
    assert has_barrier and not had_barrier  # without one, XLA would merge the two forward passes
    _assert_same(recomputed, plain)


def autocast_computes_in_bfloat16(code):
    names = notebook()
    seen = []
    names["model"][0][0].register_forward_hook(lambda *call: seen.append(call[2].dtype))
    exec(code, names)
    assert seen == [torch.bfloat16]
    assert all(p.grad.dtype == torch.float32 for p in names["model"].parameters())


def sharding_splits_the_state_and_trains_the_same(code):
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    xr.use_spmd()
    names = notebook(batch=16, on_xla=False)
    # Autograd counts devices at the first backward pass, so XLA's must exist by then.
    names.update(device=torch_xla.device(), mesh=xs.Mesh(np.arange(8), (8,), ("data",)))
    reference = copy.deepcopy(names["model"])
    optimizer = torch.optim.AdamW(reference.parameters(), lr=1e-4)
    for x, y in names["loader"]:
        optimizer.zero_grad()
        names["loss_fn"](reference(x), y).backward()
        optimizer.step()
    exec(code, names)
    torch_xla.sync(wait=True)
    weight = names["model"][0][0].weight
    for tensor in (weight, names["optimizer"].state[weight]["exp_avg"]):
        shards = torch_xla._XLAC._get_local_shards([tensor])[0]
        assert [shard.numel() for shard, _ in shards] == [weight.numel() // 8] * 8
    _assert_same(names["model"].parameters(), reference.parameters())
