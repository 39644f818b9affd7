# yaml-language-server: $schema=memmapdict.schema.json
# One step a row. The sizes are HalfCheetah's: change them for another task.
format: memmapdict/1
fields:
  obs: float32[17]
  action: float32[6]
  reward: float32
  next_obs: float32[17]
  terminated: {dtype: bool, doc: The task reached a final state}
  truncated: {dtype: bool, doc: The episode was cut short}
