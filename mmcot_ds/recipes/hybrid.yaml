# Distils wrong samples from a teacher whose prompt includes the answer, and trains correct and invalid ones by GRPO.
# The teacher has the student's initial weights.
# Set model.path and data.train to use this recipe.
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
