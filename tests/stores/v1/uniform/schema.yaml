format: memmapdict/1
store: {id: "5c41cca89afd876f4066953a839a90ba", generation: 0, capacity: 5}
batch_size: [5]
fields:
  id: int64
  tokens: {dtype: int64, shape: [null], max_shape: [2]}
...
