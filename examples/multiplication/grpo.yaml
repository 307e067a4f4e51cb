run:
  updates: 30
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16
data:
  train: runs/multiplication-data/train.jsonl
  eval: runs/multiplication-data/eval.jsonl
reward:
  functions: [final_number]
rollout:
  max_text_tokens: 24
trainer:
  lr: 1.0e-5
eval:
  every: 15
  samples: 4
