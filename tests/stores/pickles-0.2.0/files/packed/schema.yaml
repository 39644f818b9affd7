format: memmapdict/2
store: {id: "4d7abcedeacd49b56e32a7342176ad7b", generation: 0}
batch_size: [6]
x-memmapdict-structure: '[[["x"],["leaf","array"]]]'
fields:
  x: {dtype: float32, shape: [3, 2], codec: zstd}
...
