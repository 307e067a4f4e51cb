# Trains a vision-language model by GRPO on the mazes of VSP (UCSB-NLP-Chang/Visual-Spatial-Planning).
# Each row of mazes.jsonl has a prompt, an image and a map.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  vision:
    split_images: false  # An image then takes 64 tokens. Split into 17 tiles, it would take over a thousand.
data:
  train: mazes.jsonl
reward:
  functions: [examples/mazes/reward.py:walk]
rollout:
  prompts: 4
  samples: 8
  max_text_tokens: 24
trainer:
  lr: 5.0e-6
  microbatch_tokens: 512
