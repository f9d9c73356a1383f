"""A language model is sharded, fine-tuned, saved and asked for predictions, as people type it."""

import pytest

SETUP = """
import copy, peft, timm, transformers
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


def test_each_family_is_split_with_its_state_and_trains_as_one_device_does(nb):
    nb.run("""
        sizes = dict(vocab_size=67, hidden_size=32, intermediate_size=64, num_hidden_layers=1)
        sizes |= dict(num_attention_heads=2, num_key_value_heads=1, head_dim=16)
        gemma = transformers.Gemma3TextConfig(**sizes, sliding_window=4)
        vit = dict(img_size=32, embed_dim=24, depth=1, num_classes=10)
        mask = torch.arange(8) < torch.randint(3, 9, (32, 1))
        texts = [dict(input_ids=x, attention_mask=m) for x, m in zip(tokens, mask)]
        families = {
            "Gemma": (transformers.Gemma3ForCausalLM(gemma), texts),
            "BERT": (transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).eval(), texts),
            "peft": (lora(llama()), texts),
            "ViT": (timm.create_model("vit_tiny_patch16_224", **vit), torch.randn(32, 3, 32, 32)),
        }
        def train(model, batches):
            optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
            for x in batches:
                optimizer.zero_grad()
                (model(x) if torch.is_tensor(x) else model(**x).logits).square().mean().backward()
                optimizer.step()
            return optimizer
    """)
    cell = """
        found = {}
        for name, (untrained, data) in families.items():
            alone, model = copy.deepcopy(untrained), xla_magics.shard(copy.deepcopy(untrained))
            train(alone, DataLoader(data, 16))
            state = train(model, pl.MpDeviceLoader(DataLoader(data, 16), device)).state
            parts = [*model.parameters(), *(each["exp_avg"] for each in state.values())]
            found[name] = (
                gap(model.parameters(), alone.parameters()) < 1e-5,
                gap(model.parameters(), untrained.parameters()) > 1e-4,
                all("devices=" in spec(part) for part in parts if part.dim() > 1),
            )
    """
    nb.step(cell, "--spmd --out found", cores=8)
    assert nb.value("found[0]") == dict.fromkeys(["Gemma", "BERT", "peft", "ViT"], (True,) * 3)


def test_the_host_never_holds_a_second_copy(nb):
    """A rehearsal's cores are host memory too, so the model's size stays level as it moves."""
    cell = """
        import ctypes
        ctypes.CDLL(None).mallopt(-3, 2**20)  # M_MMAP_THRESHOLD: what is freed leaves the process
        def peak_mib():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16)))
        before = peak_mib()
        xla_magics.shard(model)
        found = peak_mib() - before
    """
    output = nb.step(cell, "--spmd --out found", cores=8)
    assert "each holds 128 MiB of the model's 1.00 GiB" in output.stdout
    assert nb.value("found[0]") < 384


def test_a_fit_gives_an_eighth_of_the_weights_and_checkpointing_saves_memory(nb):
    nb.run("""
        sizes = dict(hidden_size=1024, intermediate_size=4096, num_attention_heads=8)
        config = transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=8, **sizes)
        with torch.device("meta"):
            whole = 4 * transformers.LlamaForCausalLM(config).num_parameters()
    """)
    cell = """
        model = xla_magics.shard(lora(transformers.LlamaForCausalLM(config)))
        {}
        optimizer = torch.optim.AdamW(model.parameters())
        for x in pl.MpDeviceLoader(DataLoader(torch.ones(64, 1024, dtype=int), 16), device):
            optimizer.zero_grad()
            model(x, labels=x, use_cache=False).loss.backward()
            optimizer.step()
        with torch.no_grad():
            for x in pl.MpDeviceLoader(DataLoader(torch.ones(64, 64, dtype=int), 16), device):
                model.eval()(x).logits[:, -1].cpu()
    """
    temporaries = []
    for line in ("", "model.gradient_checkpointing_enable()"):
        nb.fit(cell.format(line), "--spmd")
        assert nb.value("8 * fit.split.weights / whole") == pytest.approx(1, abs=0.02)
        assert nb.value("[each.name.split()[0] for each in fit.phases]") == [
            "training",
            "inference",
        ]
        temporaries.append(nb.value("fit.split.temporaries"))
    assert temporaries[1] < temporaries[0] / 3


def test_loaded_state_is_split_and_never_whole_on_a_core(nb):
    cell = """
        trained = nn.Linear(16, 16)
        earlier = torch.optim.Adam(trained.parameters())
        trained(torch.ones(8, 16)).sum().backward()
        earlier.step()
        model = xla_magics.shard(nn.Linear(16, 16))
        optimizer = torch.optim.Adam(model.parameters())
        sent = xm.send_cpu_data_to_device(earlier.state_dict(), device)
        optimizer.load_state_dict(sent)
        found = sent["state"][0]["exp_avg"].is_xla, spec(optimizer.state[model.weight]["exp_avg"])
    """
    nb.step(cell, "--spmd --out found", cores=8)
    [(was_sent_whole, state)] = nb.value("found")
    assert not was_sent_whole and "devices=[8,1]" in state


def test_only_the_flag_switches_spmd_on(nb):
    nb.run("xr.use_spmd()")
    assert nb.on_cores("xr.is_spmd()") == [False, False]
    assert "add `--spmd`" in nb.failing_step("xr.use_spmd()").error
    assert nb.on_cores("xr.is_spmd()") == [False, False]
    assert "XLA_USE_SPMD" not in nb.step("xr.use_spmd()", "--spmd").text
    nb.run("del os.environ['XLA_USE_SPMD']")


def test_state_that_was_whole_on_the_cores_is_split_with_its_weight(nb):
    step = "model(torch.ones(8, 16).to(device)).sum().backward()\noptimizer.step()"
    nb.run("model = nn.Linear(16, 16)\noptimizer = torch.optim.Adam(model.parameters())")
    nb.step(f"model.to(device)\n{step}", "--spmd")
    nb.step(f"xla_magics.shard(model)\n{step}", "--spmd")
    assert "devices=" in nb.on_cores("spec(optimizer.state[model.weight]['exp_avg'])", "--spmd")[0]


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


def test_the_trainer_with_fsdp_scores_every_row_resumes_and_saves_an_adapter_that_loads(nb):
    nb.run("""
        rows = [{"input_ids": x, "labels": x} for x in tokens[:36]]
        def make_trainer(folder, **fsdp):
            args = transformers.TrainingArguments(
                folder, max_steps=4, save_steps=2, per_device_train_batch_size=16,
                per_device_eval_batch_size=16, dataloader_drop_last=True, learning_rate=0.01,
                bf16=True, report_to=[], fsdp=True,
                fsdp_config={"xla": True, "xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": True} | fsdp,
            )
            model, count = lora(llama(), task_type="CAUSAL_LM"), lambda p: {"n": len(p.label_ids)}
            return transformers.Trainer(model, args, train_dataset=rows, compute_metrics=count)
    """)
    cell = """
        step, first, second = xm.optimizer_step, make_trainer("first"), make_trainer("second")
        first.train()
        second.train(resume_from_checkpoint="first/checkpoint-2")
        second.save_model("adapter")
        loaded = [*peft.PeftModel.from_pretrained(llama(), "adapter").parameters()]
        states = [each["exp_avg"] for each in second.optimizer.state.values()]
        found = (
            gap(loaded, first.model.parameters()) < 1e-6 < gap(loaded, lora(llama()).parameters()),
            all("devices=" in spec(part) for part in [*second.model.parameters(), *states]),
            second.evaluate(rows)["eval_n"],
            xm.optimizer_step is step,
        )
    """
    nb.step(cell, "--spmd --out found", cores=8)
    assert nb.value("found") == [(True, True, 36, True)]
    older = nb.failing_step("make_trainer('out', xla_fsdp_v2=False)", "--spmd", cores=8)
    assert '"xla_fsdp_v2": True' in older.error
    assert "needs `--spmd`" in nb.failing_step("make_trainer('out')").error


def test_the_trainer_shards_a_model_again_that_has_been_on_the_host(nb):
    cell = """
        model, rows, found = llama(), [{"input_ids": x, "labels": x} for x in tokens], []
        for _ in range(2):
            args = transformers.TrainingArguments(
                "out", max_steps=1, report_to=[], save_strategy="no", fsdp=True,
                fsdp_config={"xla": True, "xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": True},
            )
            transformers.Trainer(model, args, train_dataset=rows).train()
            found.append(all("devices=" in spec(w) for w in model.parameters() if w.dim() > 1))
            model.cpu()
    """
    nb.step(cell, "--spmd --out found")
    assert nb.value("found") == [[True, True]]


def test_a_model_with_rotary_embeddings_runs_under_autocast(nb):
    nb.run("wanted = llama()(tokens[:4]).logits.detach()")
    nb.step("logits = llama().to(device)(tokens[:4].to(device)).logits", "--bf16", cores=1)
    assert 1e-5 < on_one_core(nb, "found = gap([logits], [wanted])", "found") < 0.01


def test_inference_mode_gives_what_no_grad_does(nb):
    cell = """
        model = llama().to(device)
        predict = torch.inference_mode()(lambda x: model(x).logits)
        with torch.inference_mode():
            logits = model(tokens[:4].to(device)).logits
        pair, wanted = [logits, predict(tokens[:4].to(device))], llama()(tokens[:4]).logits
        found = gap(pair, [wanted] * 2) < 1e-5, [each.requires_grad for each in [*pair, wanted]]
    """
    assert on_one_core(nb, cell, "found") == (True, [False, False, True])


@pytest.mark.parametrize("given", ["attention_mask=mask.to(x.device)", "use_cache=False"])
def test_a_step_does_not_wait_for_the_host_to_look_at_the_mask(nb, given):
    cell = f"""
        def logits(model, x):
            return model(x, {given}).logits
        model, mask = llama().to(device), torch.arange(8) < torch.tensor([[8], [5]])
        for x in pl.MpDeviceLoader(DataLoader(tokens[:20], 2), device):
            model.zero_grad()
            (last := logits(model, x)).sum().backward()
        found = gap([last], [logits(llama(), tokens[18:20])])
    """
    assert on_one_core(nb, cell, "found") < 1e-5
    assert nb.value("xla_magics.last_run().findings") == ()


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


def test_a_checkpoint_under_autocast_loses_no_gradient(nb):
    cell = """
        from torch.utils.checkpoint import checkpoint
        layer, x = nn.Linear(1, 1).to(device), torch.ones(2, 1).to(device)
        with torch.autocast("xla", dtype=torch.bfloat16):
            (checkpoint(layer, x, use_reentrant=False) + layer(x)).sum().backward()
        found = layer.weight.grad.item(), torch.is_autocast_cache_enabled()
    """
    assert on_one_core(nb, cell, "found") == (4, True)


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


def test_one_core_writes_the_trainer_s_weights_and_all_can_read_them(nb):
    cell = """
        args = transformers.TrainingArguments("trained", max_steps=2, save_steps=1, report_to=[])
        rows = [{"input_ids": x, "labels": x} for x in tokens]
        trainer = transformers.Trainer(llama(), args, train_dataset=rows)
        trainer.train()
        trainer.save_model("final")
        loaded = transformers.AutoModelForCausalLM.from_pretrained("final")
        found = gap(loaded.parameters(), trainer.model.parameters())
        trainer.model.save_pretrained(f"by_rank_{rank}", is_main_process=rank == 0)
    """
    nb.step(cell, "--out found")
    assert nb.value("found") == [0, 0]
    assert nb.value("[each.kind for each in xla_magics.last_run().findings]") == []
    written = nb.folder.glob("by_rank_*/*.safetensors")
    assert [path.parent.name for path in written] == ["by_rank_0"]


def test_the_cache_can_be_initialised_again(nb):
    cell = "xr.initialize_cache('cache')\n(torch.ones(1).to(device) + 1).item()"
    first, again = (nb.step(cell, cores=1).text for _ in range(2))
    assert "not loaded on a TPU" in first and "not used" not in first and "cache" not in again
    assert "not used until --fresh" in nb.step("xr.initialize_cache('other')", cores=1).text


def test_generate_is_found_to_recompile_and_its_fix_gives_the_same_tokens(nb):
    nb.run("""
        from transformers import GPT2Config, GPT2LMHeadModel, StaticCache
        sizes = dict(vocab_size=67, n_embd=32, n_layer=1, n_head=2, initializer_range=0.5)
        rotary = llama(eos_token_id=None, initializer_range=0.5).eval()
        learnt = GPT2LMHeadModel(GPT2Config(**sizes, eos_token_id=None, pad_token_id=0)).eval()
        padded = (torch.arange(8) >= torch.tensor([[0], [5]])).long()
        def generate(model):
            ids, mask = (tokens[:2] * padded).to(model.device), padded.to(model.device)
            return model.generate(ids, attention_mask=mask, max_new_tokens=12, do_sample=False)
    """)
    nb.step("generate(copy.deepcopy(rotary).to(device))", cores=1)
    [(kind, line, fix)] = nb.value(
        "[(f.kind, f.line, f.fix) for f in xla_magics.last_run().findings]"
    )
    assert (kind, line) == ("recompiling", 2)
    before, each_token = fix.split("`")[1::2]
    for name in ("rotary", "learnt"):
        fixed = f"""
            model, new, made = copy.deepcopy({name}).to(device), 12, []
            ids, mask = (tokens[:2] * padded).to(device), padded.to(device)
            {before}
            for _ in range(new):
                {each_token}
                made.append(ids.cpu())
            found = torch.equal(torch.cat(made, 1), generate({name})[:, 8:])
        """
        assert on_one_core(nb, fixed, "found")
        run = nb.value("xla_magics.last_run().compilations, xla_magics.last_run().findings")
        assert run == (2, ())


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
