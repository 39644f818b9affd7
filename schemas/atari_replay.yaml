# yaml-language-server: $schema=memmapdict.schema.json
# One Atari step a row, with single frames: an EpisodeBuffer stacks them when it samples.
format: memmapdict/1
fields:
  obs: {dtype: uint8, shape: [84, 84], dims: [H, W], doc: Grey-scale frame}
  action: int64
  reward: float32
  next_obs: {dtype: uint8, shape: [84, 84], dims: [H, W], doc: The frame after the action}
  terminated: {dtype: bool, doc: The game ended}
  truncated: {dtype: bool, doc: The episode was cut short}
