# yaml-language-server: $schema=memmapdict.schema.json
# One image of any size a row, with a class for each pixel. A path or the bytes of a file is stored as it is.
format: memmapdict/2
attrs:
  ignore_index: 255
fields:
  image: {dtype: uint8, shape: [null, null, 3], dims: [H, W, C], codec: jpeg, doc: RGB}
  mask: {dtype: uint8, shape: [null, null], dims: [H, W], codec: png, doc: "The class of each pixel, or ignore_index"}
  name: {dtype: str, doc: The source file}
