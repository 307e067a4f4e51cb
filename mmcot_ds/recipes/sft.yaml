# Trains by supervised fine-tuning on each row's completion, which may contain images.
# Set model.path and data.train to use this recipe.
loss:
  sft/all/text: 1.0
  sft/all/image: 1.0
rollout:
  prompts: 32
trainer:
  lr: 2.0e-5
