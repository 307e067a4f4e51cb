# Trains a tiny BAGEL by GRPO to generate redder images. Write the model first, with make_model.py.
run:
  updates: 40
model:
  path: runs/tiny-bagel
  bagel:
    vae_sides: [16, 32]
    vit_sides: [14, 28]
data:
  train: runs/tiny-bagel/train.jsonl
  eval: runs/tiny-bagel/eval.jsonl
reward:
  functions: ["examples/bagel/reward.py:redness"]
rollout:
  prompts: 4
  samples: 8
  max_images: 1
  image_first: true
  flow:
    height: 32
    width: 32
    timesteps: 7
    text_guidance: 2
    end_on_image: true
    window: 3
loss:
  grpo/all/image: 1.0
trainer:
  lr: 2.0e-3
  microbatch_tokens: 4096
eval:
  every: 10
  samples: 4
