format: memmapdict/1
store: {id: "1630e394d2f628f5941b9403067defcb", generation: 0}
batch_size: [3]
attrs: {"split": "train", "rate": 1.0e-05, "on": [1, null, "08"]}
fields:
  boxes: float32[null, 4]
  grid: uint8[null, null]
  caption: str
  blob: bytes
...
