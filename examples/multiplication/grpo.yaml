# Teaches multiplication by GRPO. Write the data first, with make_data.py.
run:
  updates: 100
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16
data:
  train: runs/multiplication-data/train.jsonl
  eval: runs/multiplication-data/eval.jsonl
reward:
  functions: [final_number]
rollout:
  prompts: 16
  samples: 8
  max_text_tokens: 16
  slots: 128
trainer:
  lr: 2.0e-5
  schedule: linear
  warmup_steps: 3
  microbatch_tokens: 4096
eval:
  every: 50
  samples: 4
