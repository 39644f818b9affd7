"""A script: fits under Lightning on one rank and on two, and resumes from each checkpoint. Ranks save what they saw."""

import copy
import json
import logging
import os
import warnings
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import memmapdict as md

BUCKETS = {"batch_size": None, "bucket": "tokens", "max_tokens": 30}
#: The trainer's arguments, the loader's, and whether there is validation.
ALONE = {
    "epochs": ({"max_epochs": 3}, {}, False),
    "limited": ({"max_epochs": 3, "limit_train_batches": 2}, {}, False),
    "validated": ({"max_epochs": 2, "val_check_interval": 2}, BUCKETS, True),
    "steps": ({"max_steps": 11}, {}, False),
    "steps, limited and validated": ({"max_steps": 7, "limit_train_batches": 2}, {}, True),
}
TOGETHER = {
    "epochs": ({"max_epochs": 2}, {"batch_size": 3}, True),
    "buckets": ({"max_epochs": 2}, BUCKETS, False),
    "limited": ({"max_epochs": 2, "limit_train_batches": 2}, {"batch_size": 3}, False),
}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch["id"].tolist())
        return (self.weight - batch["id"].float().mean()) ** 2

    def on_validation_start(self):
        self.validated = []

    def validation_step(self, batch):
        self.validated.append(batch["id"].tolist())
        self.log("mean", batch["id"].float().mean(), batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def loaders(options, validated):
    """With no seed."""
    training = md.Loader(store, **{"batch_size": 4, "shuffle": True, **options})
    return training, md.Loader(store, 4) if validated else None


def fit(arguments, given, ranks=1, save=None, resume=None):
    callbacks = [
        ModelCheckpoint(save, "{step}-step", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(save, "{step}-default", save_top_k=-1),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(save),
        callbacks=callbacks if save else [],
        **arguments,
    )
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        trainer.fit(model := Model(), *given, ckpt_path=resume)
    warned = [str(one.message) for one in told]
    return {"trained": model.trained, "validated": model.validated, "weight": model.weight.item(), "warned": warned}


def stop_everywhere(folder, arguments, make, ranks=1, resume=None):
    whole = fit(arguments, make(), ranks, folder, resume)
    paths = sorted(Path(folder).glob("*.ckpt"))
    return {**whole, "resumed": {path.stem: fit(arguments, make(), ranks, resume=path) for path in paths}}


def main():
    # As in `trainer.fit(model, loader)`, these are older than the process group.
    early = {name: loaders(*rest) for name, (_, *rest) in TOGETHER.items()}
    plain, found = loaders({}, False), {}
    if "LOCAL_RANK" not in os.environ:  # the first `fit` on two ranks starts the other
        for name, (arguments, *rest) in ALONE.items():
            found[name] = stop_everywhere(f"1/{name}", arguments, lambda rest=rest: loaders(*rest))
        for name, step in (("steps", 4), ("steps, limited and validated", 2)):
            arguments, *rest = ALONE[name]
            first = f"1/{name}/step={step}-default.ckpt"
            found[f"{name} again"] = stop_everywhere(f"again/{name}", arguments, lambda r=rest: loaders(*r), 1, first)
        cut = {"max_steps": 7, "limit_train_batches": 3}
        fit(cut, loaders({}, False), save="cut")
        found["cut"] = fit(cut, loaders({}, False), resume="cut/step=3-default.ckpt")
    for name, (arguments, *_) in TOGETHER.items():
        found[f"2 {name}"] = stop_everywhere(f"2/{name}", arguments, lambda n=name: map(copy.copy, early[n]), 2)
    found["1 to 2"] = fit({"max_epochs": 3}, plain, 2, resume="1/epochs/step=1-step.ckpt")
    for model in (models := [Model(), Model()]):
        exec(Path("manual.txt").read_text(), {"md": md, "store": store, "model": model})
    found["manual"] = [len(model.trained) for model in models]
    rank = torch.distributed.get_rank()
    torch.distributed.destroy_process_group()
    for step in (1, 3) if rank == 0 else ():
        path = f"2/epochs/step={step}-step.ckpt"
        found[f"2 to 1 at {step}"] = fit({"max_epochs": 3}, loaders({"batch_size": 3}, False), resume=path)
    Path(f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    store = md.open("store")
    main()
