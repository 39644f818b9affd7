"""A model's activations: recorded into a store, dumped step by step, or moved to disk until the backward pass."""
