"""Hugging Face's Trainer and collators on stores, each beside a list of dicts. It prints the name of each check.

The imports take most of the time, so the two ranks are forked from the process that makes the other checks.
"""

import copy
import multiprocessing
import os
import sys
import warnings

import numpy as np
import tokenizers
import torch
import transformers as hf
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split
from transformers import GPT2ForSequenceClassification, GPT2ForTokenClassification, GPT2LMHeadModel, Trainer

import memmapdict as md

VOCABULARY = {word: at for at, word in enumerate(["[PAD]", "[MASK]", *"abcdefghij"])}
TOKENIZER = hf.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, "a")),
    pad_token="[PAD]",
    mask_token="[MASK]",
    model_input_names=["input_ids", "attention_mask"],
)
PADDING = hf.DataCollatorWithPadding(TOKENIZER)
RANDOM = np.random.default_rng(0)
TOKENS = [RANDOM.integers(2, 12, size).tolist() for size in RANDOM.integers(1, 9, 13)]


def dataset(name, *, text=True, **columns):
    """A store and a list of dicts. With `text`, both have columns that no model takes."""
    if text:
        columns |= {"text": [f"row {at}" for at in range(13)], "id": list(range(13))}
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return md.save(name, columns, sync=False), rows


def train(data, model=GPT2ForSequenceClassification, collator=PADDING, resume=None, **options):
    """The weights after two epochs, and the loss and the logits of an evaluation."""
    torch.manual_seed(0)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 12}
    config = hf.GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1, use_cache=False)
    options = {"save_strategy": "no", "num_train_epochs": 2, "output_dir": "unused", "save_steps": 3} | options
    quiet = {"disable_tqdm": True, "logging_strategy": "no", "report_to": []}
    batches = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    arguments = hf.TrainingArguments(use_cpu=True, learning_rate=0.01, **batches, **quiet, **options)
    trainer = Trainer(model(config), arguments, collator, data, data)
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train(resume)
    weights = torch.cat([weight.flatten() for weight in trainer.model.parameters()])
    return weights.tolist(), trainer.evaluate()["eval_loss"], trainer.predict(data).predictions.tolist()


def check(name, ours, theirs):
    assert ours == theirs, name
    print(name, flush=True)


def check_training(name, store, rows, **options):
    check(name, train(store, **options), train(rows, **options))


def collators():
    store, rows = dataset("tagged", text=False, input_ids=TOKENS, labels=[[n % 2 for n in row] for row in TOKENS])
    bare = [{"input_ids": row} for row in TOKENS]
    for collator, ours, theirs in [
        (PADDING, store.select("input_ids"), bare),
        (hf.DataCollatorForLanguageModeling(TOKENIZER, mlm=False), store.select("input_ids"), bare),
        (hf.DataCollatorForLanguageModeling(TOKENIZER, mlm_probability=0.5), store.select("input_ids"), bare),
        (hf.DataCollatorForSeq2Seq(TOKENIZER), store, rows),
        (hf.DataCollatorForTokenClassification(TOKENIZER), store, rows),
        (hf.DataCollatorWithFlattening(), store, rows),
    ]:
        found = []
        for data in (theirs, ours, md.open(store.path, backend="numpy").select(*ours.keys()), ConcatDataset([ours])):
            torch.manual_seed(0)
            batches = DataLoader(data, 5, collate_fn=collator)
            found.append([{key: (value.dtype, value.tolist()) for key, value in batch.items()} for batch in batches])
        check(type(collator).__name__, found[1:], found[:1] * 3)


def one_process(store, rows):
    expected = train(rows, output_dir="run", save_strategy="steps")
    check("padding", train(store), expected)
    check("resuming", train(store, resume="run/checkpoint-3"), expected)
    check("a join", train(md.concat([store[:5], md.save("rest", store[5:], codec="zstd")])), expected)
    check("ConcatDataset", train(ConcatDataset([store[:5], store[5:]])), expected)
    check("workers", train(store, dataloader_num_workers=1), expected)
    part = random_split(store, [9, 4], torch.Generator().manual_seed(0))[0]
    check("random_split", train(part), train(Subset(rows, part.indices)))
    for strategy in ("group_by_length", "batch_rebalance"):
        check_training(strategy, store, rows, train_sampling_strategy=strategy)

    even, even_rows = dataset("even", input_ids=[(row * 4)[:4] for row in TOKENS], label=[at % 2 for at in range(13)])
    expected = train(even_rows, collator=None)
    check("default collator", train(even, collator=None), expected)
    check("NumPy backend", train(md.open(even.path, backend="numpy"), collator=None), expected)

    def changing(features):
        for feature in features:
            feature["input_ids"][0] = 2
            feature["labels"] = feature.pop("label")
            del feature["text"], feature["id"]
        return PADDING(features)

    options = {"remove_unused_columns": False}
    copies = train(rows, collator=lambda features: changing([copy.deepcopy(row) for row in features]), **options)
    check("a collator that changes rows", train(store, collator=changing, **options), copies)
    check("the store is as it was", [row.tolist() for row in store["input_ids"]], TOKENS)

    language = {"model": GPT2LMHeadModel, "collator": hf.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)}
    check_training("language model", *dataset("texts", input_ids=TOKENS), **language)
    tagging = {"model": GPT2ForTokenClassification, "collator": hf.DataCollatorForTokenClassification(TOKENIZER)}
    tags = [[token % 2 for token in row] for row in TOKENS]
    check_training("token classification", *dataset("tags", input_ids=TOKENS, labels=tags), **tagging)


def manual(block):
    md.save("reviews", {"input_ids": TOKENS * 70, "label": [0, 1] * 455, "text": ["fine"] * 910}, sync=False)
    sizes = {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 12}
    model = GPT2ForSequenceClassification(hf.GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1))
    before = model.score.weight.clone()
    arguments = hf.TrainingArguments("unused", use_cpu=True, max_steps=2, save_strategy="no", report_to=[])
    exec(block, {"md": md, "tokenizer": TOKENIZER, "model": model, "arguments": arguments})
    check("the manual's example", torch.equal(model.score.weight, before), False)


def rank(number, port, store, rows):
    place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    options = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False, "train_sampling_strategy": "group_by_length"}
    whole = train(rows, output_dir="ranks", save_strategy="steps", **options)
    assert torch.distributed.get_world_size() == 2
    check(f"rank {number}", train(store, **options), whole)
    torch.distributed.barrier()
    # With length grouping, the Trainer's resumed run is not its unbroken one, on any dataset.
    check_training(f"rank {number} resumes", store, rows, resume="ranks/checkpoint-3", **options)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Creating a tensor from a list")  # the seq2seq collator's own
    reviews = dataset("labelled", input_ids=TOKENS, label=[at % 2 for at in range(13)])
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank, args=(at, sys.argv[1], *reviews), daemon=True) for at in range(2)]
    for process in ranks:
        process.start()
    collators()
    one_process(*reviews)
    manual(sys.argv[2])
    for process in ranks:
        process.join(120)
    sys.exit(any(process.exitcode != 0 for process in ranks))
