format: memmapdict/1
store: {id: "01948c7f7e7f3947431af80063641981", generation: 0}
batch_size: []
attrs: {"split": "train", "rate": 1.0e-05, "on": [1, null, "08"]}
fields:
  scalar: float64
  empty: int8[0, 3]
  matrix: int64[3, 2]
...
