format: memmapdict/1
store: {id: "6779a44149871cf70b99ad2dc282154a", generation: 0}
batch_size: [3]
attrs: {"split": "train", "rate": 1.0e-05, "on": [1, null, "08"]}
fields:
  bool: bool[2]
  int8: int8[2]
  int16: int16[2]
  int32: int32[2]
  int64: int64[2]
  uint8: uint8[2]
  uint16: uint16[2]
  uint32: uint32[2]
  uint64: uint64[2]
  float16: float16[2]
  float32: float32[2]
  float64: float64[2]
  complex64: complex64[2]
  complex128: complex128[2]
  bfloat16: bfloat16[2]
  float8_e4m3fn: float8_e4m3fn[2]
  float8_e4m3fnuz: float8_e4m3fnuz[2]
  float8_e5m2: float8_e5m2[2]
  float8_e5m2fnuz: float8_e5m2fnuz[2]
  float8_e8m0fnu: float8_e8m0fnu[2]
...
