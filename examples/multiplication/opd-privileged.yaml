# Teaches multiplication by on-policy distillation from the model itself, which gets privileged context for the
# wrong samples. Write the data first, with make_data.py.
run:
  updates: 40
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/multiplication-data/train.jsonl
  eval: runs/multiplication-data/eval.jsonl
routing:
  mode: privileged_wrong
loss:
  opd/wrong/text: 1.0
  opd/correct/text: 1.0
opd:
  teacher_temperature: 0.5
reward:
  functions: [final_number]
rollout:
  prompts: 32
  samples: 2
  max_text_tokens: 16
  slots: 128
trainer:
  lr: 1.5e-5
  schedule: linear
  warmup_steps: 3
  microbatch_tokens: 4096
eval:
  every: 40
  samples: 4
