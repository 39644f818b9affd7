format: memmapdict/1
store: {id: "c318e5d8ddd47cef6e903961c129c5b7", generation: 1, sparse: true}
batch_size: [3, 2]
fields:
  next:
    fields:
      new: int16
...
