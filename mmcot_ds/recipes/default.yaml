# GRPO teaches a tiny, randomly initialised model to name the larger of two digits. Nothing is downloaded.
run:
  updates: 60
model:
  path: builtin:toy
data:
  train: builtin:toy-train
  eval: builtin:toy-eval
reward:
  functions: [final_number]
rollout:
  prompts: 16
  samples: 16
  max_text_tokens: 4
  slots: 256
trainer:
  lr: 1.0e-3
  microbatch_tokens: 256
eval:
  every: 20
  samples: 16
