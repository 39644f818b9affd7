format: memmapdict/1
store: {id: "46403f0bf71d6ce28774b9e520632e32", generation: 0, capacity: 5}
batch_size: [5]
attrs: {"torchrl": {"max_size": 5, "inner": [], "lone": false, "tensordicts": [{"key": [], "batch_size": []}]}}
fields:
  id: int64
  index: int64
...
