"""Fine-tune DistilGPT2 on the text of a Parquet file, kill the run, and resume it to the very same weights.

    pip install transformers pyarrow
    python examples/finetune_gpt2.py [--parquet FILE] [--folder PATH]

The file needs a column `text`. By default one is made of the reference manual that comes with Python. The three
runs take about five minutes on two cores.
"""

import argparse
import multiprocessing
import os
import pydoc_data.topics
import signal
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import memmapdict as md

LONGEST, TOKENS_A_BATCH = 128, 384
#: What the model's loss skips, and so what batches are padded with.
IGNORED = -100


def write_manual(path: Path) -> Path:
    text = "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
    pyarrow.parquet.write_table(pyarrow.table({"text": [part for part in paragraphs if part.count(" ") > 8]}), path)
    return path


def tokenised(options: argparse.Namespace) -> md.MemmapDict:
    """Each step is all or nothing, so whatever a killed run has left is either complete or not there."""
    path = options.folder / "corpus"
    store = md.open(path, "r+") if path.exists() else md.convert(options.parquet, path, keys=["text"])
    if "tokens" not in store:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        store.map(lambda batch: {"tokens": tokenizer(batch["text"], truncation=True, max_length=LONGEST).input_ids})
    return store.select("tokens").subset(store["tokens"].sizes[:, 0] > 1)


def loss_of(model: torch.nn.Module, batch) -> torch.Tensor:
    labels = batch["tokens"]
    return model(labels.clamp(min=0), attention_mask=labels != IGNORED, labels=labels).loss


def held_out_loss(model: torch.nn.Module, store: md.MemmapDict) -> float:
    model.eval()
    total = count = 0
    with torch.no_grad():
        for batch in md.Loader(store, None, bucket="tokens", max_tokens=TOKENS_A_BATCH, pad=IGNORED):
            predicted = (batch["tokens"][:, 1:] != IGNORED).sum().item()
            total, count = total + loss_of(model, batch).item() * predicted, count + predicted
    model.train()
    return total / count


def train(options: argparse.Namespace, name: str, die_at: int | None = None) -> None:
    """Go on from the checkpoint of this name, if there is one."""
    corpus, checkpoint = tokenised(options), options.folder / name
    held_out, rest = corpus[::50], corpus.subset(torch.arange(len(corpus)) % 50 > 0)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    loader = md.Loader(rest, None, shuffle=True, seed=0, bucket="tokens", max_tokens=TOKENS_A_BATCH, pad=IGNORED)
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        state = md.load(checkpoint)
        for key, part in parts.items():
            part.load_state_dict(state[key])
        step = state["step"]
        torch.set_rng_state(state["dropout"])
    print(f"{name}: at step {step}, the held-out loss is {held_out_loss(model, held_out):.3f}", flush=True)

    while step < options.steps:
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            step += 1
            if step == die_at:
                print(f"{name}: killed at step {step}", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            if step % options.save_every == 0 or step == options.steps:
                state = {key: part.state_dict() for key, part in parts.items()}
                md.save(
                    checkpoint, {**state, "step": step, "dropout": torch.get_rng_state()}, overwrite=True, tied=True
                )
            if step == options.steps:
                break
    print(f"{name}: at step {step}, the held-out loss is {held_out_loss(model, held_out):.3f}", flush=True)


def in_a_process(*arguments) -> None:
    process = multiprocessing.Process(target=train, args=arguments)
    process.start()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise SystemExit(process.exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parquet", type=Path, help="a Parquet file, or a folder of them")
    parser.add_argument("--folder", type=Path, help="where to keep the tokens and checkpoints; by default nowhere")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = options.folder or Path(scratch)
        options.parquet = options.parquet or write_manual(Path(scratch, "manual.parquet"))
        in_a_process(options, "unbroken")
        in_a_process(options, "broken", options.steps // 2)
        in_a_process(options, "broken")
        ours, theirs = (md.load(options.folder / name)["model"] for name in ("broken", "unbroken"))
        if different := [key for key in theirs if not torch.equal(ours[key], theirs[key])]:
            raise SystemExit(f"the resumed run differs in {', '.join(different)}")
        print(f"All {len(theirs)} tensors of the resumed model equal those of the unbroken run, bit for bit.")


if __name__ == "__main__":
    main()
