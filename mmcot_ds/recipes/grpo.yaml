# GRPO with the token-mean loss. Needs model.path and data.train.
loss:
  grpo/all/text: 1.0
  grpo/all/image: 1.0
reward:
  functions: [final_number]
rollout:
  prompts: 8
  samples: 8
trainer:
  lr: 1.0e-6
