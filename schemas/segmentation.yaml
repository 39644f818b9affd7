# yaml-language-server: $schema=memmapdict.schema.json
# One image a row, with a class for each pixel.
format: memmapdict/1
attrs:
  ignore_index: 255
fields:
  image:
    dtype: uint8
    shape: [3, 512, 512]
    dims: [C, H, W]
    doc: RGB
  mask:
    dtype: uint8
    shape: [512, 512]
    dims: [H, W]
    doc: The class of each pixel, or ignore_index
  name: {dtype: str, doc: The source file}
