# yaml-language-server: $schema=memmapdict.schema.json
# One image of any size a row, with any number of objects. A path or the bytes of a file is stored as it is.
format: memmapdict/2
attrs:
  box_format: xyxy
fields:
  image: {dtype: uint8, shape: [null, null, 3], dims: [H, W, C], codec: jpeg, doc: RGB}
  image_id: int64
  objects:
    doc: One entry for each object, in the same order in every leaf
    fields:
      boxes: {dtype: float32, shape: [null, 4], dims: [object, coordinate], doc: In pixels}
      labels: {dtype: int64, shape: [null], dims: [object]}
      crowd: {dtype: bool, shape: [null], dims: [object], doc: The box covers many objects}
