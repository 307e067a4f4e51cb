# Distils one tiny BAGEL into another, in text and in images. Write both models first, with make_model.py.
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
teacher:
  path: runs/tiny-bagel-teacher
rollout:
  prompts: 8
  samples: 2
  max_text_tokens: 8
  max_images: 1
  image_first: true
  flow:
    height: 32
    width: 32
    timesteps: 7
    text_guidance: 2
loss:
  opd/all/text: 1.0
  opd/all/image: 1.0
trainer:
  lr: 3.0e-3
  microbatch_tokens: 4096
eval:
  every: 10
  samples: 4
