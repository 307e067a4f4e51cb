# Trains by on-policy distillation, with the reverse KL over the full vocabulary.
# Set model.path, teacher.path and data.train to use this recipe.
loss:
  opd/all/text: 1.0
  opd/all/image: 1.0
rollout:
  prompts: 16
  samples: 4
trainer:
  lr: 1.0e-5
