# A teacher who has seen the answer corrects the wrong samples, and GRPO trains the others.
# The teacher is the initial weights. Needs model.path and data.train.
routing:
  mode: privileged_wrong
loss:
  opd/wrong/text: 1.0
  opd/wrong/image: 1.0
  grpo/correct/text: 1.0
  grpo/correct/image: 1.0
  grpo/invalid/text: 1.0
  grpo/invalid/image: 1.0
reward:
  functions: [final_number]
trainer:
  lr: 5.0e-6
