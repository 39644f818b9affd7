fields:
  x: {dtype: int32, shape: [2], file: raw.bin, offset: 4}
