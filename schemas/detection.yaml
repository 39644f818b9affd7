# yaml-language-server: $schema=memmapdict.schema.json
# One image a row, with any number of objects.
format: memmapdict/1
attrs:
  box_format: xyxy
fields:
  image: {dtype: uint8, shape: [3, 640, 640], dims: [C, H, W], doc: RGB}
  image_id: int64
  objects:
    doc: One entry for each object, in the same order in every leaf
    fields:
      boxes: {dtype: float32, shape: [null, 4], dims: [object, coordinate], doc: In pixels}
      labels: {dtype: int64, shape: [null], dims: [object]}
      crowd: {dtype: bool, shape: [null], dims: [object], doc: The box covers many objects}
