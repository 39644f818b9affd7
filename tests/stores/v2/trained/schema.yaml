format: memmapdict/2
store: {id: "49548ea13dfeb2e4ff560f284a4204f5", generation: 0}
batch_size: [40]
fields:
  line: {dtype: str, codec: zstd}
...
