"""A small language model whose blocks are numbered children, as in GPT-2."""

import torch
from torch import nn

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, hidden):
        query, key, value = self.qkv(self.norm(hidden)).chunk(3, dim=-1)
        hidden = hidden + nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return hidden + self.mlp(hidden)


class Model(nn.Module):
    """Returns the hidden state after each block."""

    def __init__(self, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, WIDTH)
        self.transformer = nn.ModuleDict({"h": nn.ModuleList(Block() for _ in range(depth))})

    def forward(self, tokens, fail_after=None):
        states = [self.embed(tokens)]
        for number, block in enumerate(self.transformer["h"]):
            states.append(block(states[-1]))
            if number == fail_after:
                raise ZeroDivisionError
        return states[1:]


class Calls(nn.Module):
    """A model that is `function(self, x)`, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


def state_of(model):
    """The attributes, hooks and frozen parameters, which a recording must leave as they were."""
    modules = [(set(vars(each)), list(each._forward_hooks), list(each._forward_pre_hooks)) for each in model.modules()]
    return modules, [parameter.requires_grad for parameter in model.parameters()]


def tokens(rows, length, seed=0):
    return torch.randint(50, (rows, length), generator=torch.Generator().manual_seed(seed))
