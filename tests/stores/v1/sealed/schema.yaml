format: memmapdict/1
store: {id: "f5ff78ac9c0978e51bbaa93fd46d8946", generation: 0, capacity: 8}
batch_size: [8]
fields:
  obs: int64
  reward: float64
  terminated: bool
  truncated: bool
...
