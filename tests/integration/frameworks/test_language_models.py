"""A language model is sharded, fine-tuned, saved and asked for predictions, as people type it."""

import pytest

SETUP = """
import copy, peft, transformers
def llama(kind=transformers.LlamaForCausalLM, **options):
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    return kind(transformers.LlamaConfig(vocab_size=67, pad_token_id=0, **sizes, **options))
def lora(model, **options):
    config = peft.LoraConfig(r=8, target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)
torch.manual_seed(0)
tokens = torch.randint(1, 67, (100, 8))
def gap(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return max((a.detach().cpu() - b.detach().cpu()).abs().max().item() for a, b in pairs)
def spec(tensor):
    return torch_xla._XLAC._get_xla_sharding_spec(tensor)
"""


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    return nb


def on_one_core(nb, cell, name):
    nb.step(cell, f"--out {name}", cores=1)
    return nb.value(name)[0]


def test_a_sharded_model_trains_as_one_device_does_and_predicts_every_row(nb):
    nb.run("""
        def train(model, batches):
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            for x in batches:
                optimizer.zero_grad()
                model(x, labels=x).loss.backward()
                optimizer.step()
            return optimizer
        alone = llama(tie_word_embeddings=True)
        train(alone, DataLoader(tokens[:48], 16))
    """)
    cell = """
        model = xla_magics.shard(llama(tie_word_embeddings=True))
        optimizer = train(model, pl.MpDeviceLoader(DataLoader(tokens[:48], 16), device))
        matrices = [w for w in model.parameters() if w.dim() == 2]
        specs = [spec(t) for w in matrices for t in (w, optimizer.state[w]["momentum_buffer"])]
        loader, batches = pl.MpDeviceLoader(DataLoader(tokens[:99], 48), device), []
        with torch.no_grad():
            for x in loader:
                specs.append(spec(x))
                batches.append(model(x).logits[:, -1].cpu())
            predicted = xla_magics.gather(batches, loader)
            wanted = alone(tokens[:99]).logits[:, -1]
        largest_gap = max(gap(model.parameters(), alone.parameters()), gap(predicted, wanted))
        are_tied = model.lm_head.weight is model.model.embed_tokens.weight
        found = largest_gap, all("devices=" in each for each in specs), are_tied
    """
    output = nb.step(cell, "--spmd --out found", cores=8)
    [(largest_gap, are_sharded, are_tied)] = nb.value("found")
    assert largest_gap < 1e-5 and are_sharded and are_tied
    assert "each holds 11.7 KiB of the model's 89.1 KiB" in output.stdout


def test_state_that_was_made_before_follows_its_weight(nb):
    cell = """
        model = nn.Linear(16, 16)
        optimizer = torch.optim.Adam(model.parameters())
        for place in ("cpu", device):
            model(torch.ones(8, 16).to(place)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            xla_magics.shard(model)
        torch_xla.sync()
        found = spec(optimizer.state[model.weight]["exp_avg"])
    """
    nb.step(cell, "--spmd --out found", cores=8)
    assert "devices=[8,1]" in nb.value("found[0]")


@pytest.mark.parametrize(
    ("split", "are_batches_split"),
    [
        ("xla_magics.shard(model)", True),
        ("xs.mark_sharding(model.to(device).weight, mesh, ('data', None))", False),
    ],
)
def test_new_cores_split_the_batches_as_the_old_ones_did(nb, split, are_batches_split):
    nb.run("model = nn.Linear(8, 8)")
    read = """[
        each.is_xla and "devices=" in spec(each)
        for x in pl.MpDeviceLoader(DataLoader(tokens, 100), device) for each in (model.weight, x)
    ]"""
    nb.step(f"import torch_xla.distributed.spmd as xs\n{split}", "--spmd", cores=8)
    assert nb.on_cores(read, "--spmd", cores=8) == [[True, are_batches_split]]
    nb.failing_step("os.kill(os.getpid(), 9)", "--spmd", cores=8)
    assert nb.on_cores(read, "--spmd", cores=8) == [[True, are_batches_split]]
    assert nb.on_cores(read, "--spmd --fresh", cores=8) == [[False, False]]


def test_shard_says_where_it_works(nb):
    assert "--spmd" in nb.fail("xla_magics.shard(nn.Linear(8, 8))").text
    assert "--spmd" in nb.failing_step("xla_magics.shard(nn.Linear(8, 8))", cores=1).text
    assert nb.value("torch_xla._XLAC._xla_runtime_is_initialized()") is False


def test_the_trainer_with_fsdp_and_peft_trains_and_predicts_every_row(nb):
    cell = """
        model = lora(llama(transformers.LlamaForSequenceClassification), task_type="SEQ_CLS")
        before = copy.deepcopy([w for w in model.parameters() if w.requires_grad])
        rows = [{"input_ids": x, "labels": int(x[0] % 2)} for x in tokens]
        args = transformers.TrainingArguments(
            "out", max_steps=2, per_device_train_batch_size=16, per_device_eval_batch_size=16,
            dataloader_drop_last=True, report_to=[], fsdp="full_shard",
            fsdp_config={"xla": True, "xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": False},
        )
        trainer = transformers.Trainer(model, args, train_dataset=rows)
        trainer.train()
        predicted = trainer.predict(rows)
        with torch.no_grad():
            last = model(tokens[-8:].to(device)).logits
        moved = gap(before, [w for w in model.parameters() if w.requires_grad])
        is_in_order = gap(torch.tensor(predicted.predictions[-8:]), last) < 1e-5
        found = moved > 0, len(predicted.predictions), is_in_order
    """
    nb.step(cell, "--spmd --out found", cores=8)
    assert nb.value("found") == [(True, 100, True)]


@pytest.mark.parametrize(
    "make", ["llama(attention_dropout=0.5)", "lora(llama(), lora_dropout=0.5)"]
)
def test_checkpointing_recomputes_with_the_same_dropout(nb, make):
    cell = f"""
        def gradients(recomputes):
            model, calls = {make}.to(device).train(), []
            if recomputes:
                model.gradient_checkpointing_enable()
            [*(m for m in model.modules() if "MLP" in type(m).__name__)][0].register_forward_hook(
                lambda *_: calls.append(1)
            )
            torch_xla.sync()
            torch_xla.manual_seed(3)
            x = tokens[:4].to(device)
            model(x, labels=x, use_cache=False).loss.backward()
            found = [w.grad for w in model.parameters() if w.requires_grad]
            text = torch_xla._XLAC._get_xla_tensors_hlo(found)
            torch_xla.sync()
            return found, len(calls), "opt-barrier" in text
        (plain, *how), (recomputed, *how_now) = gradients(False), gradients(True)
        found = gap(plain, recomputed) < 1e-6, how, how_now
    """
    assert on_one_core(nb, cell, "found") == (True, [1, False], [2, True])


def test_torch_s_checkpoint_takes_keywords_containers_and_frozen_inputs(nb):
    nb.run("from torch.utils.checkpoint import checkpoint")
    cell = """
        layer, x = nn.Linear(4, 4).to(device), torch.ones(2, 4).to(device)
        def block(x, by):
            return {"y": layer(x) * by[0], "size": len(x)}
        out = checkpoint(block, x, by=[x + 2], use_reentrant=False)
        out["y"].sum().backward()
        found = out["size"], layer.bias.grad.tolist()
    """
    assert on_one_core(nb, cell, "found") == (2, [6.0] * 4)
    boxed = "import types\ncheckpoint(lambda x: types.SimpleNamespace(y=layer(x)), x)"
    assert "would get no gradients" in nb.failing_step(boxed, cores=1).text


def test_models_adapters_and_tensors_are_saved_from_the_device(nb):
    nb.run("from safetensors.torch import load_file, save_file, save_model")
    nb.step(
        """
        model = llama(tie_word_embeddings=True).to(device)
        model.save_pretrained("whole")
        save_model(model, "model.safetensors")
        save_file({"x": torch.ones(2).to(device) + 1}, "x.safetensors")
        lora(llama()).to(device).save_pretrained("adapter")
        transformers.AutoModelForCausalLM.from_pretrained("whole").to(device).train()
        """,
        cores=1,
    )
    nb.run("""
        whole = transformers.AutoModelForCausalLM.from_pretrained("whole")
        assert gap(whole.parameters(), llama(tie_word_embeddings=True).parameters()) == 0
        adapted = peft.PeftModel.from_pretrained(llama(), "adapter")
        assert gap(adapted.parameters(), lora(llama()).parameters()) == 0
        assert len(load_file("model.safetensors")) == len([*whole.parameters()])
    """)
    assert nb.value("load_file('x.safetensors')['x'].tolist()") == [2, 2]


def test_the_cache_can_be_initialised_again(nb):
    cell = "xr.initialize_cache('cache')\n(torch.ones(1).to(device) + 1).item()"
    first, again = (nb.step(cell, cores=1).text for _ in range(2))
    assert "not loaded on a TPU" in first and "not used" not in first and "cache" not in again
    assert "not used until --fresh" in nb.step("xr.initialize_cache('other')", cores=1).text


def test_generate_is_found_to_recompile_and_its_fix_compiles_twice(nb):
    cell = """
        model = llama(eos_token_id=None).to(device).eval()
        wanted = model.generate(tokens[:2].to(device), max_new_tokens=12, do_sample=False).cpu()
    """
    assert "StaticCache" in nb.step(cell, cores=1).text
    assert nb.value("[(f.kind, f.line) for f in xla_magics.last_run().findings]") == [
        ("recompiling", 3)
    ]
    fixed = """
        cache = transformers.StaticCache(config=model.config, max_cache_len=20)
        ids, new = tokens[:2].to(device), []
        with torch.no_grad():
            for _ in range(12):
                ids = model(ids, past_key_values=cache).logits[:, -1:].argmax(-1); torch_xla.sync()
                new.append(ids.cpu())
        found = torch.equal(torch.cat(new, 1), wanted[:, 8:])
    """
    assert on_one_core(nb, fixed, "found")
    assert nb.value("xla_magics.last_run().compilations, xla_magics.last_run().findings") == (2, ())


@pytest.mark.parametrize("first", ["", "states(model)"], ids=["on the cores", "in the notebook"])
def test_a_model_gives_its_hidden_states_wherever_it_was_built(nb, first):
    nb.run(f"""
        def states(model):
            ids = tokens[:1].to(model.device)
            return len(model(ids, output_hidden_states=True).hidden_states)
        model = llama()
        {first}
    """)
    expected = nb.value("model.config.num_hidden_layers + 1")
    assert nb.on_cores("states(model.to(device))", "--fresh") == [expected] * 2
    assert nb.value("states(model)") == expected
    nb.failing_step("os.kill(os.getpid(), 9)")
    assert nb.on_cores("states(model)") == [expected] * 2
    nb.step("""
        import transformers
        sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
        other = transformers.ElectraModel(transformers.ElectraConfig(**sizes))
        states(other)
    """)
    nb.run("%tpu_pull other")
    assert nb.value("states(other)") == 2
