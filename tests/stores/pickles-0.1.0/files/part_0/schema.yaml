format: memmapdict/1
store: {id: "565e7157b5d8b187e05d818268a0f965", generation: 0}
batch_size: [3]
fields:
  "n": int64
...
