format: memmapdict/2
store: {id: "da4cb5978fb55b12f23026bdf880fa0b", generation: 0}
batch_size: [3]
fields:
  floats: {dtype: float32, shape: [130], codec: zstd}
  grid: {dtype: int16, shape: [null, null], codec: zstd}
  caption: {dtype: str, codec: zstd}
...
