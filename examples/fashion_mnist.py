"""Build Fashion-MNIST as two stores, train a small network through `md.Loader`, and write its predictions back.

    apt-get install dataset-fashion-mnist
    python examples/fashion_mnist.py fashion [--source FOLDER]

The images and labels are Zalando Research's (Han Xiao, Kashif Rasul and Roland Vollgraf, 2017; MIT licence). The data
set has no masks: the one stored here is computed from the pixels, as those that are not black.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import memmapdict as md

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


class FashionMNIST:
    """An ordinary map-style dataset over the four `.gz` files. `split` is "train" or "t10k"."""

    def __init__(self, source, split):
        self.images = read_idx(source / f"{split}-images-idx3-ubyte.gz")
        self.labels = read_idx(source / f"{split}-labels-idx1-ubyte.gz")

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image, label = self.images[index], int(self.labels[index])
        return {"image": image, "label": label, "mask": image > 0, "class_name": CLASSES[label]}


def read_idx(path):
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def built(path, source, split):
    """The store, built only once. A build that was interrupted goes on from where it stopped."""
    try:
        return md.build(path, FashionMNIST(source, split), workers=2)
    except FileExistsError:
        return md.open(path, "r+")


def inputs(batch):
    """The image and its mask as two channels."""
    return torch.stack([batch["image"] / 255, batch["mask"].float()], dim=1)


def network():
    return nn.Sequential(
        nn.Conv2d(2, 16, 4, stride=2, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, len(CLASSES)),
    )


def train(store, epochs, device):
    model = network().to(device)
    loader = md.Loader(store.exclude("class_name"), 256, shuffle=True, seed=0, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=epochs * len(loader))
    for epoch in range(epochs):
        start, total = time.perf_counter(), 0.0
        for batch in loader:
            loss = nn.functional.cross_entropy(model(inputs(batch)), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}, {time.perf_counter() - start:.1f} s")
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the stores go")
    parser.add_argument("--source", type=Path, default=SOURCE, help="the folder of the four .gz files")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if not (options.source / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"Fashion-MNIST is not in {options.source}. Install dataset-fashion-mnist, or pass --source.")

    start = time.perf_counter()
    training = built(options.folder / "train", options.source, "train")
    test = built(options.folder / "test", options.source, "t10k")
    print(f"{len(training):,} and {len(test):,} rows are ready after {time.perf_counter() - start:.1f} s")

    torch.manual_seed(0)
    model = train(training, options.epochs, options.device)
    with torch.no_grad():
        batches = md.Loader(test.select("image", "mask"), 1000, device=options.device)
        test["prediction"] = torch.cat([model(inputs(batch)).argmax(dim=1) for batch in batches])
    test.close()

    test = md.open(options.folder / "test")
    print(test)
    print(f"test accuracy: {(test['prediction'] == test['label']).float().mean():.2%}")


if __name__ == "__main__":
    main()
