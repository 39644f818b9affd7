"""What the guides say beyond their Python blocks: that a second run works, and their Hugging Face and torchrun code."""

import os
import re
import shlex
import socket
import subprocess
import sys

import pytest
import tokenizers
import transformers as hf
from support.pages import ROOT, blocks, page_runner

import memmapdict as md

GUIDES = ROOT / "docs" / "guides"
END = "<|endoftext|>"


@pytest.fixture(scope="module")
def run_with_torch_loaded():
    with page_runner() as run:
        yield run


@pytest.mark.parametrize("page", [GUIDES.parent / "start.md", *sorted(GUIDES.glob("*.md"))], ids=lambda page: page.name)
@pytest.mark.slow
def test_a_second_run_works(page, tmp_path, run_with_torch_loaded):
    in_one_folder = tmp_path / page.name
    in_one_folder.write_text(
        f"```python\nimport os\nos.chdir({str(tmp_path)!r})\n```\n{page.read_text('utf-8')}", "utf-8"
    )
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        done = run_with_torch_loaded(in_one_folder, tmp_path / name)
        assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("**/schema.yaml"))


@pytest.fixture
def run_with_hugging_face(tmp_path, monkeypatch):
    """Runs a guide with its Hugging Face block after its stand-ins, and a tiny GPT-2 in the place of the Hub's."""
    monkeypatch.chdir(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, END: 1, "green": 2, "bottles": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END).save_pretrained("model")
    config = hf.GPT2Config(vocab_size=4, n_embd=16, n_layer=4, n_head=2, bos_token_id=1, eos_token_id=1)
    hf.GPT2Model(config).save_pretrained("model")

    def run(name, **names):
        (stand_ins, *rest), (real,) = blocks(GUIDES / name, "python"), blocks(GUIDES / name, "py")
        exec("\n".join([stand_ins, real.replace("distilbert/distilgpt2", "model"), *rest]), names)
        return names

    return run


def test_text_takes_a_hugging_face_tokenizer(run_with_hugging_face):
    names = run_with_hugging_face("text.md")
    assert md.open("corpus")["tokens"][0].tolist() == [0, 2, 3, 1]
    model = hf.AutoModelForCausalLM.from_pretrained("model")
    assert model(**{name: names[name] for name in ("input_ids", "attention_mask", "labels")}).loss > 0


def test_activations_takes_a_hugging_face_model(run_with_hugging_face):
    run_with_hugging_face("activations.md", texts=["green bottles", "bottles"] * 20)
    store = md.open("acts")
    assert store.schema["h.2"].shape == (None, 16)
    assert [row.tolist() for row in store["token"]] == [[2, 3], [3]] * 20


def test_many_machines_prepares_on_two_ranks_and_trains_on_two_nodes(tmp_path):
    page = GUIDES / "many-machines.md"
    (tmp_path / "prepare.py").write_text("\n".join(blocks(page, "python")))
    (tmp_path / "train.py").write_text(blocks(page, "py")[0])
    prepare, train, train_on_nodes = (block for block in blocks(page, "sh") if block.startswith("torchrun"))
    assert train == prepare.replace("prepare.py", "train.py")

    def torchrun(*lines):
        with socket.create_server(("127.0.0.1", 0)) as free:
            loopback = f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
        options = {"cwd": tmp_path, "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
        command = [sys.executable, "-m", "torch.distributed.run", *loopback.split()]
        nodes = [subprocess.Popen(command + shlex.split(line)[1:], text=True, **options) for line in lines]
        try:
            printed = "".join(node.communicate(timeout=300)[0] for node in nodes)
        finally:
            for node in nodes:
                node.terminate()
        assert [node.returncode for node in nodes] == [0] * len(nodes)
        return printed

    torchrun(prepare)
    printed = torchrun(*(train_on_nodes.replace("$NODE", node).replace("$FIRST", "127.0.0.1") for node in "01"))
    assert sorted(re.findall(r"rank (\d), epoch 2: 400 of 800 rows, loss 0.000", printed)) == ["0", "1"]
