format: memmapdict/1
store: {id: "a506792c0d100e0c1d33a9abd7d6afda", generation: 0, capacity: 5}
batch_size: [4]
fields:
  id: int64
  tokens: {dtype: int64, shape: [null], max_shape: [2]}
...
