# yaml-language-server: $schema=memmapdict.schema.json
# One sequence a row. The width is GPT-2 small's. Add a line for each further layer.
format: memmapdict/1
attrs:
  model: gpt2
fields:
  tokens: int32[128]
  attention_mask: bool[128]
  residual:
    layer_0: &layer {dtype: bfloat16, shape: [128, 768], dims: [position, channel]}
    layer_1: *layer
    layer_2: *layer
    layer_3: *layer
