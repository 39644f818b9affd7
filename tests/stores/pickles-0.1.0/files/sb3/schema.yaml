format: memmapdict/1
store: {id: "20947515487a90cb372736929602d7e7", generation: 0, capacity: 4}
batch_size: [3]
attrs: {"n_envs": 1}
fields:
  obs: float32[1]
  action: int64[1]
  next_obs: float32[1]
  reward: float32
  done: bool
  timeout: bool
  run: int64
...
