# For the mazes of VSP (UCSB-NLP-Chang/Visual-Spatial-Planning), as rows with a prompt, an image and a map.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  vision:
    split_images: false  # 64 tokens for a picture, where 17 tiles would take over a thousand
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
