# Trains by GRPO, with the loss averaged over all tokens as in DAPO.
# Set model.path and data.train to use this recipe.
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
