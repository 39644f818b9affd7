"""Record one block of DistilGPT2, and train a sparse autoencoder on its tokens, shuffled.

    pip install transformers
    python examples/sparse_autoencoder.py [--text FILE] [--store PATH]

The blocks after the recorded one never run. The text is by default the reference manual that comes with Python, and its
last tenth is held out. With the same `--store`, model and text, a second run skips what is recorded already.
"""

import argparse
import pydoc_data.topics
import tempfile
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

import memmapdict as md

LENGTH, BATCH = 64, 16


class Autoencoder(nn.Module):
    """Rebuilds a state from the `active` features that respond to it most."""

    def __init__(self, sample: torch.Tensor, features: int, active: int):
        super().__init__()
        self.mean, self.scale, self.active = sample.mean(0), sample.var(0).mean().sqrt(), active
        directions = nn.functional.normalize(torch.randn(features, sample.shape[1]))
        self.encoder, self.decoder = nn.Parameter(directions / 2), nn.Parameter(directions)

    def forward(self, states: torch.Tensor):
        strengths, chosen = ((states - self.mean) / self.scale @ self.encoder.T).relu().topk(self.active)
        rebuilt = nn.functional.embedding_bag(chosen, self.decoder, per_sample_weights=strengths, mode="sum")
        return rebuilt * self.scale + self.mean, chosen[strengths > 0]


def passages(tokenizer, path: Path | None, most: int) -> torch.Tensor:
    """The text as rows of `LENGTH` tokens. No paragraph comes twice, so none is both trained on and held out."""
    text = path.read_text(encoding="utf-8") if path else "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
    tokens = torch.tensor(tokenizer("\n".join(paragraphs), verbose=False).input_ids[:most])
    return tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)


def record(model, layer: str, tokens: torch.Tensor, path: Path) -> None:
    with torch.inference_mode(), md.record(model, path, layer, stop=True) as recorder:
        for start in range(len(recorder), len(tokens), BATCH):
            batch = tokens[start : start + BATCH]
            # A first token's state is many times larger than the others, and would be most of the variance.
            recorder.attach(mask=(torch.arange(LENGTH) > 0).expand_as(batch))
            model(batch, use_cache=False)


def train(autoencoder: Autoencoder, loader: md.Loader, layer: str, optimizer: torch.optim.Optimizer) -> None:
    for batch in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(autoencoder(batch[layer])[0], batch[layer]).backward()
        optimizer.step()


@torch.no_grad()
def report(autoencoder: Autoencoder, states: torch.Tensor) -> str:
    rebuilt, active = autoencoder(states)
    explained = 1 - (rebuilt - states).square().sum() / (states - states.mean(0)).square().sum()
    features = len(autoencoder.decoder)
    return (
        f"explained variance {explained:.1%}, {len(active) / len(states):.1f} of {features:,} features active a token, "
        f"{1 - len(active.unique()) / features:.1%} never active"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a text file with blank lines between paragraphs")
    parser.add_argument("--store", type=Path, help="where to keep the activations; by default they are removed")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--layer", default="h.2", help="the module to record")
    parser.add_argument("--tokens", type=int, default=80_000, help="how much of the text to use, at most")
    parser.add_argument("--features", type=int, default=2048)
    parser.add_argument("--active", type=int, default=32, help="how many features a token may use")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    torch.manual_seed(0)
    layer, tokens = options.layer, passages(AutoTokenizer.from_pretrained(options.model), options.text, options.tokens)
    if len(tokens) < 10:
        parser.error(f"at least {10 * LENGTH} tokens are needed")

    with tempfile.TemporaryDirectory() as scratch:
        path = options.store or Path(scratch, "activations")
        record(AutoModel.from_pretrained(options.model).eval(), layer, tokens, path)
        store = md.open(path)
        split = len(store) * 9 // 10
        by_token, held_out = store[:split].flatten(0, 1), store[split:].flatten(0, 1).read()[layer]
        print(f"{len(by_token):,} tokens of {layer} to train on, and {len(held_out):,} held out")

        autoencoder = Autoencoder(by_token[::16].read()[layer], options.features, options.active)
        optimizer = torch.optim.Adam(autoencoder.parameters(), lr=1e-3, fused=True)
        loader = md.Loader(by_token, 256, shuffle=True, seed=0)
        for epoch in range(options.epochs):
            loader.set_epoch(epoch)
            train(autoencoder, loader, layer, optimizer)
            print(f"epoch {epoch + 1}, held out: {report(autoencoder, held_out)}")


if __name__ == "__main__":
    main()
