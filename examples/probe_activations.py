"""Record every block of DistilGPT2, and train a linear probe on each from the store.

    pip install transformers
    python examples/probe_activations.py [--text FILE] [--store PATH]

The probe tells from one token's hidden state whether the *next* token starts a new word. The labels are computed from
the text, which by default is the reference manual that comes with Python. Stop the script at any point: with the same
`--store` and text it goes on from where it was.
"""

import argparse
import pydoc_data.topics
import tempfile
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import memmapdict as md

MODEL = "distilbert/distilgpt2"
BATCH, LONGEST = 16, 64


def paragraphs(path: Path | None, most: int) -> list[str]:
    text = path.read_text(encoding="utf-8") if path else "\n\n".join(pydoc_data.topics.topics.values())
    found = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))  # no repeats, so none in both splits
    return [part for part in found if len(part.split()) >= 15][:most]


def record(model, tokenizer, texts: list[str], path: Path) -> None:
    starts_word = torch.tensor(
        [token.startswith("Ġ") for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    )
    with torch.inference_mode(), md.record(model, path, modules=["h.*", "ln_f"]) as recorder:
        for start in range(len(recorder), len(texts), BATCH):
            batch = tokenize(tokenizer, texts[start : start + BATCH])
            ids, following = batch.input_ids[:, :-1], batch.input_ids[:, 1:]
            recorder.attach({"token": ids, "label": starts_word[following]}, mask=batch.attention_mask[:, 1:])
            model(ids, use_cache=False)


def tokenize(tokenizer, texts: list[str]):
    return tokenizer(texts, padding=True, truncation=True, max_length=LONGEST + 1, return_tensors="pt")


def check(model, tokenizer, texts: list[str], store: md.MemmapDict) -> None:
    batch = tokenize(tokenizer, texts[:BATCH])
    with torch.inference_mode():
        states = model(batch.input_ids[:, :-1], use_cache=False, output_hidden_states=True).hidden_states
    # The model's own list starts with the embeddings, and gives the last block's output after the final norm.
    keys = [*(f"h.{layer}" for layer in range(len(model.h) - 1)), "ln_f"]
    recorded = store[:BATCH].flatten(0, 1).read()
    for key, state in zip(keys, states[1:], strict=True):
        if not torch.equal(recorded[key], state[batch.attention_mask[:, 1:].bool()]):
            raise SystemExit(f"{key} differs from the model's hidden states")
    print("The first batch equals the model's own hidden states, bit for bit.")


def probe(train: md.MemmapDict, test: md.MemmapDict, key: str) -> float:
    """Train on shuffled tokens, and return the accuracy on those of other paragraphs."""
    width = train.schema[key].shape[0]
    model = torch.nn.Sequential(torch.nn.LayerNorm(width, elementwise_affine=False), torch.nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = md.Loader(train.select(key, "label"), 256, shuffle=True, seed=0)
    for epoch in range(5):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            logits = model(batch[key]).squeeze(1)
            torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].float()).backward()
            optimizer.step()
    with torch.no_grad():
        batches = md.Loader(test.select(key, "label"), 4096)
        return sum(((model(b[key]).squeeze(1) > 0) == b["label"]).sum().item() for b in batches) / len(test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a text file with blank lines between paragraphs")
    parser.add_argument("--store", type=Path, help="where to keep the activations; by default they are removed")
    parser.add_argument("--paragraphs", type=int, default=256)
    options = parser.parse_args()
    texts = paragraphs(options.text, options.paragraphs)
    if len(texts) < 5:
        parser.error("at least 5 paragraphs of 15 words are needed")
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()
    tokenizer.pad_token = tokenizer.eos_token

    with tempfile.TemporaryDirectory() as scratch:
        path = options.store or Path(scratch, "activations")
        record(model, tokenizer, texts, path)
        store = md.open(path)
        print(store)
        check(model, tokenizer, texts, store)
        split = len(store) * 4 // 5
        train, test = store[:split].flatten(0, 1), store[split:].flatten(0, 1)
        share = test.select("label").read()["label"].float().mean().item()
        print(f"{len(train):,} tokens to train on, {len(test):,} to test; chance is {max(share, 1 - share):.1%}")
        for layer in range(len(model.h)):
            print(f"block {layer}: {probe(train, test, f'h.{layer}'):.1%}")


if __name__ == "__main__":
    main()
