format: memmapdict/2
store: {id: "0fd3d7cded8f1573774a795735aaf523", generation: 0, capacity: 8}
batch_size: [8]
fields:
  obs: {dtype: uint8, shape: [2, 3], codec: zstd}
  reward: float32
  terminated: bool
  truncated: bool
...
