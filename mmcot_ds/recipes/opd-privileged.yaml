# Distils wrong samples from a teacher whose prompt includes the answer. Correct samples are distilled from the same
# teacher without the answer, which keeps the student close to where it started.
# The teacher has the student's initial weights.
# Set model.path and data.train to use this recipe.
routing:
  mode: privileged_wrong
loss:
  opd/wrong/text: 1.0
  opd/wrong/image: 1.0
  opd/correct/text: 1.0
  opd/correct/image: 1.0
reward:
  functions: [final_number]
trainer:
  lr: 1.0e-5
