format: memmapdict/2
store: {id: "e79b4bd8abcff5bc8cbc4816e45639d7", generation: 0}
batch_size: [6]
fields:
  plain: json
  packed: {dtype: json, codec: zstd}
...
