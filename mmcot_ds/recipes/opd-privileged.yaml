# A teacher who has seen the answer corrects the wrong samples, and the plain teacher anchors the correct ones.
# The teacher is the initial weights. Needs model.path and data.train.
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
