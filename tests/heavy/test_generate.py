"""Hugging Face models inside `record` and under `generate`, and the two examples that use one."""

import copy
import re
import runpy
import subprocess
import sys

import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers as hf
from support.activations import state_of
from support.pages import ROOT, blocks

import memmapdict as md

EXAMPLE = ROOT / "examples" / "sparse_autoencoder.py"
WORDS, PAD = 12, 0
PROMPTS = torch.tensor([[PAD, PAD, 3, 4, 5], [6, 7, 8, 9, 10], [PAD, PAD, PAD, PAD, 11]])
MASK = (PROMPTS != PAD).long()
SIZES = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": PAD}


def gpt2(seed=0, kind=hf.GPT2LMHeadModel):
    torch.manual_seed(seed)
    return kind(hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, initializer_range=0.3, **SIZES)).eval()


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(initializer_range=0.3, **sizes, **SIZES)).eval()


def t5():
    torch.manual_seed(0)
    config = hf.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=PAD, **SIZES)
    return hf.T5ForConditionalGeneration(config).eval()


def tokenizer():
    """The words are the numbers of their tokens."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"<pad>": PAD} | {str(n): n for n in range(1, WORDS)}, "1")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


#: A model, its embedding and its first block.
DECODERS = {
    "gpt2": (gpt2, "transformer.wte", "transformer.h.0"),
    "llama": (llama, "model.embed_tokens", "model.layers.0"),
}
_, EMBED, BLOCK = DECODERS["gpt2"]
SAMPLES = {"do_sample": True, "num_return_sequences": 3}
SEARCHES = {
    "greedy": {},
    "samples": SAMPLES,
    "no cache": SAMPLES | {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "padded with the end token": SAMPLES | {"pad_token_id": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5},
    "guidance": {"guidance_scale": 2.0, "return_dict_in_generate": True},
}


def generated(model, prompts=PROMPTS, mask=MASK, **options):
    torch.manual_seed(1)
    result = model.generate(prompts, attention_mask=mask, max_new_tokens=8, **options)
    return getattr(result, "sequences", result)


def until_the_end(sequences, start):
    """Which positions come no later than the first end token among the new ones."""
    ended = (sequences == 2) & (torch.arange(sequences.shape[1]) >= start)
    return ended.cumsum(1) - ended.long() == 0


def assert_rows(leaf, padded, kept):
    assert len(leaf) == len(padded)
    for row, states, real in zip(leaf, padded, kept, strict=True):
        torch.testing.assert_close(row, states[real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(("decoder", "stop"), [("gpt2", False), ("llama", True)])
def test_a_row_is_a_plain_pass_over_a_finished_sequence(tmp_path, decoder, stop, search):
    make, embed, block = DECODERS[decoder]
    model, options = make(), SEARCHES[search]
    unrecorded = generated(model, **options)
    before, times = state_of(model), options.get("num_return_sequences", 1)
    with md.record(model, tmp_path, block, inputs=embed, stop=stop) as recorder:
        recorder.attach({"prompt": PROMPTS, "text": ["a", "b", "c"]}, mask=MASK)
        sequences = generated(model, **options)
    assert state_of(model) == before and torch.equal(sequences, unrecorded)
    kept = until_the_end(sequences, 5)
    assert "do_sample" not in options or not kept.all()
    kept[:, :5] = MASK.repeat_interleave(times, 0)
    positions = (kept.cumsum(1) - 1).clamp(min=0)
    plain = model(sequences, attention_mask=kept, position_ids=positions, output_hidden_states=True)
    store = md.open(tmp_path)
    assert_rows(store[block], plain.hidden_states[1], kept)
    assert_rows(store["inputs", embed], sequences, kept)
    assert_rows(store["prompt"], sequences[:, :5], kept[:, :5])
    assert store["text"].tolist() == sorted("abc" * times)


@pytest.mark.parametrize("search", ["greedy", "samples", "no cache", "beams"])
def test_an_encoder_and_its_decoder_have_their_own_lengths(tmp_path, search):
    model, source, mask = t5(), PROMPTS.flip(1), MASK.flip(1)
    with md.record(model, tmp_path, ["encoder.final_layer_norm", "lm_head"]):
        sequences = generated(model, source, mask, **SEARCHES[search])
    source, mask = (each.repeat_interleave(len(sequences) // 3, 0) for each in (source, mask))
    plain, store = model(source, mask, decoder_input_ids=sequences), md.open(tmp_path)
    assert_rows(store["encoder.final_layer_norm"], plain.encoder_last_hidden_state, mask.bool())
    assert_rows(store["lm_head"], plain.logits, until_the_end(sequences, 1))


def test_a_source_that_is_not_text_goes_with_its_mask(tmp_path):
    sizes = {
        f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = hf.Speech2TextConfig(d_model=16, conv_channels=8, input_feat_per_channel=4, init_std=0.3, **sizes, **SIZES)
    model, audio = hf.Speech2TextForConditionalGeneration(config).eval(), torch.randn(2, 16, 4)
    mask = (torch.arange(16) < torch.tensor([[16], [6]])).long()
    with md.record(model, tmp_path, "lm_head"):
        sequences = generated(model, audio, mask)
    plain = model(audio, mask, decoder_input_ids=sequences)
    assert_rows(md.open(tmp_path)["lm_head"], plain.logits, until_the_end(sequences, 1))


@pytest.mark.parametrize("kind", ["assistant", "lookup", "early exit", "cache", "chunks"])
def test_drafts_and_a_filled_cache(tmp_path, kind):
    model, prompt = llama(), PROMPTS[1:2]
    options = {
        "assistant": {"assistant_model": gpt2(1)},
        "lookup": {"prompt_lookup_num_tokens": 2},
        "early exit": {"assistant_early_exit": 1},
        "cache": {"cache": model(prompt[:, :3], use_cache=True).cache},
        "chunks": {"prefill_chunk_size": 2},
    }[kind]
    with md.record(model, tmp_path, "lm_head"):
        sequences = generated(model, prompt, None, **options)
    assert_rows(md.open(tmp_path)["lm_head"], model(sequences).logits, sequences >= 0)


def test_a_criterion_ends_a_row_though_the_padding_is_the_end_token(tmp_path):
    def by_row(tokens, scores):
        return tokens.shape[1] >= torch.tensor([6, 8, 7])

    model = gpt2()
    with md.record(model, tmp_path, inputs=EMBED):
        generated(model, stopping_criteria=[by_row], pad_token_id=2, suppress_tokens=[2])
    assert [len(row) for row in md.open(tmp_path)["inputs", EMBED]] == [4, 8, 3]


def test_a_transform_sees_no_padding_which_is_inferred_as_generate_does(tmp_path):
    model = gpt2()
    with (
        md.record(model, tmp_path / "ends", inputs=EMBED, transform=lambda _, ids: ids[:, [0, -1]]),
        md.record(model, tmp_path / "all", inputs=EMBED) as recorder,
    ):
        recorder.attach({"number": range(9)})
        generated(model, mask=None, **SAMPLES)
        generated(copy.deepcopy(model))
    rows = md.open(tmp_path / "all")["inputs", EMBED]
    assert [row[0] for row in rows] == [3] * 3 + [6] * 3 + [11] * 3
    assert md.open(tmp_path / "ends")["inputs", EMBED].tolist() == [row[[0, -1]].tolist() for row in rows]


def test_generate_continues_a_masked_recording(tmp_path):
    model = gpt2()
    with md.record(model, tmp_path, BLOCK, dtype="bfloat16", codec="zstd") as recorder:
        recorder.attach(mask=MASK)
        model(PROMPTS, attention_mask=MASK, use_cache=False)
        generated(model, min_new_tokens=8)
    assert [len(row) for row in md.open(tmp_path)[BLOCK]] == [3, 5, 1, 11, 13, 9]


class WithoutPrompt(hf.GPT2LMHeadModel):
    def generate(self, prompts, **options):
        return super().generate(prompts, **options)[:, prompts.shape[1] :]


def test_what_cannot_be_run_again_is_refused(tmp_path):
    model = gpt2()
    with md.record(model, tmp_path, BLOCK) as recorder:
        with pytest.raises(ValueError, match="how inputs_embeds= goes on"):
            generated(model, None, inputs_embeds=torch.ones(3, 5, 16))
        with pytest.raises(ValueError, match="needs the whole prompt"):
            generated(model, PROMPTS[:, 2:])
        recorder.attach(mask=torch.ones(3, 5))
        with pytest.raises(md.SchemaError, match="must equal its attention_mask"):
            generated(model)
    with md.record(model, tmp_path, BLOCK, grads=True), pytest.raises(ValueError, match="no backward pass"):
        generated(model)
    model = gpt2(kind=WithoutPrompt)
    with md.record(model, tmp_path, BLOCK), pytest.raises(RuntimeError, match="as the model saw them"):
        generated(model)
    assert not len(md.open(tmp_path))


def test_a_sequence_that_is_longer_than_the_context_says_so(tmp_path):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=6, **SIZES)).eval()
    with md.record(model, tmp_path, BLOCK), pytest.raises(IndexError, match="one token fewer"):
        model.generate(PROMPTS[1:2], min_new_tokens=2, max_new_tokens=2)


def test_steps_that_are_recorded_as_passes_are_warned_of_once(tmp_path):
    model = gpt2()
    with pytest.warns(RuntimeWarning, match="each step") as caught, md.record(model.transformer, tmp_path, "h.0"):
        generated(model, min_new_tokens=8)
    assert len(caught) == 1 and len(md.open(tmp_path)) == 3 * 8


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_gradients_of_a_model_with_its_own_outputs_and_checkpoints(tmp_path, reentrant):
    model, ids = llama().train(), PROMPTS[1:2]
    plain = model(ids, labels=ids, output_hidden_states=True)
    wanted = torch.autograd.grad(plain.loss, [plain.hidden_states[1], plain.hidden_states[2]])
    if reentrant is None:
        model.requires_grad_(False)
    else:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with md.record(model, tmp_path, ["model.layers.0", "model"], grads=True):
        model(ids, labels=ids, use_cache=False).loss.backward()
    grads = md.open(tmp_path)["grads"]
    torch.testing.assert_close((grads["model.layers.0"], grads["model", "last_hidden_state"]), wanted)


def test_the_block_of_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (block,) = blocks(ROOT / "docs" / "reference" / "activations.md", "py")
    exec(block, {"md": md, "model": gpt2(), "tokenizer": tokenizer(), "prompts": ["3 4 5", "6"]})
    assert [row[0] for row in md.open("answers")["inputs", EMBED]] == [3] * 4 + [6] * 4


def test_the_sparse_autoencoder_learns_and_a_second_run_records_nothing(tmp_path, monkeypatch, capsys):
    tokenizer().save_pretrained(tmp_path / "model")
    gpt2(kind=hf.GPT2Model).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(map(str, torch.randint(WORDS, (6400,)).tolist())))
    arguments = "--model model --text text --store store --layer h.0 --features 64 --active 8 --epochs 8"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments.split()])
    outputs = []
    for _ in range(2):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        outputs.append(capsys.readouterr().out)
    explained = [float(share) for share in re.findall(r"explained variance ([\d.]+)%", outputs[0])]
    assert outputs[0] == outputs[1] and "5,670 tokens" in outputs[0] and "8.0 of 64 features" in outputs[0]
    assert explained[0] < explained[-1] > 80


@pytest.mark.slow
def test_a_killed_fine_tuning_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    """In a process of its own, since it forks. An epoch has three batches or four, so the run spans several."""
    tokenizer().save_pretrained(tmp_path / "model")
    gpt2().save_pretrained(tmp_path / "model")
    texts = [" ".join(str(3 + word % 9) for word in range(1 + row % 30)) for row in range(60)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "texts.parquet")
    arguments = "--model model --parquet texts.parquet --steps 16 --save-every 5"
    command = [sys.executable, EXAMPLE.with_name("finetune_gpt2.py"), *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    losses = re.findall(r"at step (\d+), the held-out loss is ([\d.]+)", done.stdout)
    assert [step for step, _ in losses] == ["0", "16", "0", "5", "16"] and float(losses[-1][1]) < float(losses[0][1])
    assert "killed at step 8" in done.stdout and "bit for bit" in done.stdout
