# Teaches multiplication by on-policy distillation from a larger model. Write the data first, with make_data.py.
run:
  updates: 20
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: runs/multiplication-data/train.jsonl
  eval: runs/multiplication-data/eval.jsonl
loss:
  opd/all/text: 1.0
reward:
  functions: [final_number]  # This reward is only measured. OPD doesn't train on it.
rollout:
  max_text_tokens: 16
trainer:
  lr: 2.0e-5
  microbatch_tokens: 4096
eval:
  every: 20
  samples: 2
