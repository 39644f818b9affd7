"""Hugging Face's `generate` inside a recording: a row for each sequence.

Its steps are not recorded. They never see the last token, and hold padding, beams that lose and drafts that are
rejected. Each finished sequence is run through the model once more, alone, and that pass is its row.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from memmapdict.activations.capture import Pass, tensors_in
from memmapdict.activations.hooks import Hooks
from memmapdict.activations.override import override
from memmapdict.errors import SchemaError, warn
from memmapdict.kernels.types import Array
from memmapdict.schema.series import lineage

#: Arguments of `generate` that only choose the tokens, or that the finished sequence stands for.
_OF_THE_SEARCH = {
    *("decoder_input_ids", "negative_prompt_ids", "negative_prompt_attention_mask"),
    *("cache", "past_key_values", "use_cache", "logits_to_keep", "return_dict"),
}
_BY_HAND = "Call generate outside the `with` block, and call the model on its result inside."


class _Ends:
    """Where the stopping criteria of one `generate` ended a sequence. Its tokens alone cannot tell that."""

    def __init__(self) -> None:
        self.config: Any = None
        #: By length, the hashes of the sequences that were done at that length.
        self._done: defaultdict[int, set[int]] = defaultdict(set)

    def watch(self, criteria: Any, config: Any) -> Any:
        class Watched(type(criteria)):  # type: ignore[misc]
            def __call__(_, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                done = super().__call__(tokens, *args, **kwargs)
                self._done[tokens.shape[-1]].update(map(_hash, tokens[done].cpu().numpy()))
                return done

        self.config = config
        return Watched(criteria)

    def length(self, sequence: Array) -> int | None:
        """None if the criteria never saw this sequence end."""
        ends = [end for end in sorted(self._done) if self._done[end] and _hash(sequence[:end]) in self._done[end]]
        if not ends:
            return None
        padding = np.isin(sequence, [*self.tokens("pad"), *self.tokens("eos")])
        return next((end for end in ends if padding[end:].all()), len(sequence))

    def tokens(self, kind: str) -> list[int]:
        found = getattr(self.config, f"{kind}_token_id")
        return [] if found is None else torch.as_tensor(found).flatten().tolist()


class _Prompts:
    """The arguments of one `generate`, from which come those of a plain call for each sequence."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        given = {name: value for name, value in kwargs.items() if value is not None and name not in _OF_THE_SEARCH}
        self._has_encoder = model.config.is_encoder_decoder
        self._name = model.main_input_name if self._has_encoder else "input_ids"
        found = [*args[:1], given.pop("inputs", None), given.pop(self._name, None)]
        self._inputs: Any = next((each for each in found if each is not None), None)
        self.mask: Any = given.pop("attention_mask", None)
        for name, value in given.items():
            if not hasattr(model.generation_config, name) and tensors_in((), value):
                raise ValueError(f"md.record cannot tell how {name}= goes on over the new tokens. {_BY_HAND}")
        self._text = self._name == "input_ids"
        if self._text and self.mask is not None and (self._inputs is None or self._inputs.shape != self.mask.shape):
            raise ValueError(
                "md.record needs the whole prompt, and generate was given an attention_mask of another shape than its "
                "input_ids. Give all the tokens, those that a cache holds too."
            )
        accepted = inspect.signature(model.forward).parameters
        self._options = {name: value for name, value in given.items() if name in accepted}
        self._options |= {"use_cache": False} if "use_cache" in accepted else {}

    def __len__(self) -> int:
        return 1 if self._inputs is None else len(self._inputs)

    def check_mask(self, attached: Array) -> None:
        if self.mask is None or not np.array_equal(attached, self.mask.cpu().numpy() == 1):
            raise SchemaError(
                "a mask that is attached before generate is for the extras, and must equal its attention_mask. "
                "Give generate that mask, or attach none."
            )

    def calls(self, sequences: torch.Tensor, ends: _Ends) -> Iterator[dict[str, Any]]:
        if self._inputs is None and self._has_encoder:
            raise ValueError(f"md.record needs the encoder's {self._name}, and generate was given none. {_BY_HAND}")
        for number, sequence in enumerate(sequences):
            length = ends.length(sequence.cpu().numpy()) if sequences.dim() == 2 else None
            if length is None:
                raise RuntimeError(
                    "this generate does not return the sequences as the model saw them, prompt and all, so md.record "
                    f"cannot run them again. {_BY_HAND}"
                )
            prompt, sequence = number * len(self) // len(sequences), sequence[:length]
            if self._has_encoder:
                yield {**self._source(prompt), "decoder_input_ids": sequence[None], **self._options}
            else:
                yield {"input_ids": self._without_padding(prompt, sequence, ends)[None], **self._options}

    def _source(self, prompt: int) -> dict[str, Any]:
        source = self._inputs[prompt]
        if self.mask is None:
            return {self._name: source[None]}
        if self._text:
            return {self._name: source[self.mask[prompt].to(source.device) == 1][None]}
        return {self._name: source[None], "attention_mask": self.mask[prompt][None]}

    def _without_padding(self, prompt: int, sequence: torch.Tensor, ends: _Ends) -> torch.Tensor:
        if self._inputs is None:
            return sequence
        given = self._inputs[prompt].to(sequence.device)
        if not torch.equal(sequence[: len(given)], given):
            raise RuntimeError(f"this generate has changed the prompt, so its padding is not known. {_BY_HAND}")
        kept = torch.ones_like(sequence, dtype=torch.bool)
        if self.mask is not None:
            kept[: len(given)] = self.mask[prompt] == 1
        elif (pad := ends.tokens("pad")) and pad[0] not in ends.tokens("eos"):  # as generate infers it
            kept[: len(given)] = given != pad[0]
        return sequence[kept]


class _Thread(threading.local):
    ends: _Ends | None = None


class Generation:
    """`begin` returns the pass of a `generate`, with its extras, and `finish` gets it whole."""

    def __init__(self, hooks: Hooks, begin: Callable[[], Pass], finish: Callable[[Pass], None]) -> None:
        self._hooks, self._begin, self._finish = hooks, begin, finish
        self._thread = _Thread()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        model = self._hooks.model
        with contextlib.ExitStack() as stack:
            if _can_generate(type(model)):
                stack.enter_context(override(model, "generate", self._generate))
                stack.enter_context(override(model, "_get_stopping_criteria", self._criteria))
            yield

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hooks = self._hooks
        if hooks.busy:  # as when the model drafts for itself
            return self._with_ends(None, generate, args, kwargs)
        rows, ends = self._begin(), _Ends()
        if hooks.gradients:
            raise ValueError(f"generate has no backward pass, and grads=True needs one. {_BY_HAND}")
        prompts = _Prompts(hooks.model, args, kwargs)
        if rows.mask:
            prompts.check_mask(rows.mask.kept)
        with hooks.muted():
            result = self._with_ends(ends, generate, args, kwargs)
        sequences = getattr(result, "sequences", result)
        if not isinstance(sequences, torch.Tensor):
            raise RuntimeError(f"this generate returns a {type(result).__name__}, with no sequences. {_BY_HAND}")
        with torch.no_grad():
            singles = [self._run_again(call) for call in prompts.calls(sequences, ends)]
        if rows.count == len(prompts):
            rows.repeat(len(sequences) // len(prompts))
        rows.add_singles(singles)
        self._finish(rows)
        return result

    def _run_again(self, call: dict[str, Any]) -> Pass:
        try:
            return self._hooks.run(_on(self._hooks.model.device, call))
        except Exception as error:
            error.add_note(
                "md.record was running a finished sequence through the model, with the last token, which generate "
                "never feeds. If the sequence fills the model's context, generate one token fewer."
            )
            raise

    def _with_ends(self, ends: _Ends | None, generate: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, self._thread.ends = self._thread.ends, ends
        try:
            return generate(*args, **kwargs)
        finally:
            self._thread.ends = outer

    def _criteria(self, make: Callable[..., Any], /, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        criteria, ends = make(generation_config, *args, **kwargs), self._thread.ends
        return criteria if ends is None else ends.watch(criteria, generation_config)


def warn_if_a_step() -> bool:
    """Whether this pass is one step of a `generate` that the recording does not stand in for, which it warns of."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _GENERATE:
        frame = frame.f_back
    if frame:
        warn(
            "each step of this generate is recorded as a pass of its own. For a row for each sequence, give md.record "
            "the model that has the generate, and call it as model.generate(...) inside the `with` block."
        )
    return frame is not None


_GENERATE = ("transformers.generation.utils", "generate")


def _can_generate(kind: type) -> bool:
    return "transformers.GenerationMixin" in lineage(kind) and hasattr(kind, "_get_stopping_criteria")


def _on(device: Any, call: Mapping[str, Any]) -> dict[str, Any]:
    """`generate` takes a prompt that is on the CPU, and a plain call does not."""
    movable = device.type != "meta"
    return {name: item.to(device) if movable and torch.is_tensor(item) else item for name, item in call.items()}


def _hash(tokens: Array) -> int:
    return hash(tokens.astype(np.int64).tobytes())
