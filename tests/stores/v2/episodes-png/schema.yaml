format: memmapdict/2
store: {id: "9d6e3e12529674c9942a68628333c5f8", generation: 0, capacity: 8}
batch_size: [8]
fields:
  obs: {dtype: uint8, shape: [2, 3], codec: png}
  reward: float32
  terminated: bool
  truncated: bool
...
