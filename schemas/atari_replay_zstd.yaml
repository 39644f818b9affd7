# yaml-language-server: $schema=memmapdict.schema.json
# One Atari step a row, with single compressed frames: an EpisodeBuffer stacks them when it samples.
format: memmapdict/2
fields:
  obs: {dtype: uint8, shape: [84, 84], dims: [H, W], codec: zstd, doc: Grey-scale frame}
  action: int64
  reward: float32
  next_obs: {dtype: uint8, shape: [84, 84], dims: [H, W], codec: zstd, doc: The frame after the action}
  terminated: {dtype: bool, doc: The game ended}
  truncated: {dtype: bool, doc: The episode was cut short}
