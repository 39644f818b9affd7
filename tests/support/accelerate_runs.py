"""A script for two ranks: trains beside accelerate, saves at each step, and resumes. Ranks save what they saw."""

import json
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

import memmapdict as md

OPTIONS = {"early": {"batch_size": 3}, "late": {"batch_size": None, "bucket": "tokens", "max_tokens": 30}}


def train(loader, save=None, resume=None):
    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(1, 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(resume)
    trained = []
    for _ in range(loader.state_dict()["epoch"], 2):
        for batch in loader:
            trained.append(batch["id"].tolist())
            optimizer.zero_grad()
            accelerator.backward((model(batch["id"].float()[:, None]) - 1).square().mean())
            optimizer.step()
            if save:
                accelerator.save_state(f"{save}/step={len(trained)}-step")
        if save:
            accelerator.save_state(f"{save}/step={len(trained)}-epoch")
    accelerator.wait_for_everyone()
    return {"trained": trained, "weight": next(model.parameters()).item()}


def main():
    store, found = md.open("store"), {}
    loaders = {"early": [md.Loader(store, shuffle=True, **OPTIONS["early"]) for _ in range(9)]}
    assert len(loaders["early"][0]) == 5
    accelerator = Accelerator(cpu=True)
    loaders["late"] = [md.Loader(store, shuffle=True, **OPTIONS["late"]) for _ in range(20)]
    for name, made in loaders.items():
        whole = train(made.pop(), save=name)
        resumed = {path.name: train(made.pop(), resume=path) for path in sorted(Path(name).iterdir())}
        found[name] = {**whole, "resumed": resumed}
    found["objects"] = [row for batch in md.Loader(store, 4) for row in gather_object(batch["id"].tolist())]
    padded = [accelerator.gather(accelerator.pad_across_processes(b["id"], pad_index=-1)) for b in md.Loader(store, 4)]
    found["padded"] = torch.cat(padded).tolist()
    found["full"] = [accelerator.gather(batch["id"]).tolist() for batch in md.Loader(store, 3, drop_last=True)]
    model = torch.nn.Linear(1, 1)
    given = {"md": md, "store": store, "model": model, "optimizer": torch.optim.SGD(model.parameters())}
    exec(Path("manual.txt").read_text(), given)
    Path(f"{accelerator.process_index}.json").write_text(json.dumps(found))
    accelerator.end_training()


if __name__ == "__main__":
    main()
