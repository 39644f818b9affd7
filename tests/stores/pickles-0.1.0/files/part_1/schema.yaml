format: memmapdict/1
store: {id: "c0a86f63b7e993539e9aa83bb6b48b5a", generation: 0}
batch_size: [3]
fields:
  "n": int64
...
