format: memmapdict/1
store: {id: "9f437966a202bd036e6da22460afd9ca", generation: 0, capacity: 5}
batch_size: [5]
fields:
  id: int64
  tokens: {dtype: int64, shape: [null], max_shape: [2]}
...
