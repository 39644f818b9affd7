# yaml-language-server: $schema=memmapdict.schema.json
# One image of any size a row, with its class. A path or the bytes of a file is stored as it is.
format: memmapdict/2
fields:
  image: {dtype: uint8, shape: [null, null, 3], dims: [H, W, C], codec: jpeg, doc: RGB}
  label: int64
