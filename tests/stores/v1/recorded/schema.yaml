format: memmapdict/1
store: {id: "e3db6ad8aba6affd10bb448962b71e19", generation: 0}
batch_size: [1]
attrs: {"masked_keys": [["0"]]}
fields:
  "0": int64[null, 3]
...
