format: memmapdict/2
store: {id: "34b4e3dac462352f25d1097135e0ef51", generation: 0}
batch_size: [3]
fields:
  photo: {dtype: uint8, shape: [null, null, 3], codec: jpeg}
  mask: {dtype: uint8, shape: [2, 3], codec: png}
...
