format: memmapdict/1
store: {id: "f64e12a7b450acff5b2cde0a62fe899f", generation: 0, capacity: 5}
batch_size: [5]
fields:
  id: int64
  tokens: {dtype: int64, shape: [null], max_shape: [2]}
...
