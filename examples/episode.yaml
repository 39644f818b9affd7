# One step of CartPole. With no batch_size, a store starts empty and grows.
attrs: {env: CartPole-v1}
fields:
  obs: {dtype: float32, shape: [4], doc: "position, velocity, angle, angular velocity"}
  action: int64
  return: float32
  next:
    obs: float32[4]
    reward: float32
    terminated: bool
