format: memmapdict/1
store: {id: "de9f019eac6ba2a893ae215dd563ed44", generation: 0}
batch_size: [1]
attrs: {"split": "train", "rate": 1.0e-05, "on": [1, null, "08"]}
fields:
  state:
    fields:
      "a/b": int64
      "..": int64
      "": int64
      Obs: int64
      obs: int64
      "naïve": int64
      CON: int64
      schema.yaml: int64
      dtype: int64
      longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglong: int64
  lock: int64
  none:
    fields: {}
...
