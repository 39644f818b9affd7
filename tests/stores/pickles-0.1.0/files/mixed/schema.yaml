format: memmapdict/1
store: {id: "23704ac90b4acfdae04a99b0271ae6a0", generation: 0}
batch_size: [6]
fields:
  x: float32[3, 2]
  g:
    fields:
      "n": int64
      tokens: int64[null]
  text: str
  layer_0: int64
  layer_1: int64
...
