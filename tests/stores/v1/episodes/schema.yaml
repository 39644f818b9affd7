format: memmapdict/1
store: {id: "5acfc0918deb9da408e8b04a20672185", generation: 1, capacity: 8}
batch_size: [8]
fields:
  obs: int64
  reward: float64
  terminated: bool
  truncated: bool
...
