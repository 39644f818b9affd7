format: memmapdict/2
store: {id: "524981094c48dd01f25046eabbc0f78d", generation: 0, capacity: 5}
batch_size: [5]
fields:
  tokens: {dtype: int64, shape: [null], codec: raw}
  frame: {dtype: int64, shape: [3, 2], codec: zstd}
...
