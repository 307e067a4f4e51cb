# On-policy distillation by full-vocabulary reverse KL. Needs model.path, teacher.path and data.train.
loss:
  opd/all/text: 1.0
  opd/all/image: 1.0
rollout:
  prompts: 16
  samples: 4
trainer:
  lr: 1.0e-5
