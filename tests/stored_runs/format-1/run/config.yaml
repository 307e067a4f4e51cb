run:
  seed: 0
  updates: 2
  output_dir: run
  allow_changes: []
model:
  path: model
  dtype: float32
  activation_checkpointing: false
  lora:
    rank: 0
    alpha: null
    targets:
    - q_proj
    - k_proj
    - v_proj
    - o_proj
    - gate_proj
    - up_proj
    - down_proj
  vision:
    train: false
    split_images: null
    max_pixels: null
  codec:
    name: null
    width: 16
    height: 16
    grey: false
    levels: 8
    pixels_per_position: 1
teacher:
  path: null
  weights: average
  average_decay: 0.5
  shard: false
  template: '{prompt} a={answer}'
  always_privileged: false
data:
  train: data.jsonl
  eval: data.jsonl
  shuffle: true
  chat_template: true
  system_prompt: null
  max_image_pixels: 50000000
  cache_root: null
rollout:
  prompts: 2
  samples: 4
  max_text_tokens: 16
  max_images: 2
  image_first: false
  temperature: 1.0
  image_temperature: 1.0
  guidance: 1.0
  top_k: 0
  top_p: 1.0
  scheduling: dynamic
  cache_autocast: true
  slots: 64
  cuda_graphs: true
  release_memory: false
  force_caps: false
reward:
  functions:
  - reward.py:even
  weights: null
  format_pattern: (?i)(####|\\boxed\{|<answer>|answer is|answer:)\s*[^\s}<]
routing:
  mode: privileged_wrong
  threshold: 1.0
  denominator: shared
loss:
  opd/wrong/text: 1.0
  opd/wrong/image: 1.0
  grpo/correct/text: 1.0
  grpo/correct/image: 1.0
  grpo/invalid/text: 1.0
  grpo/invalid/image: 1.0
grpo:
  variant: dapo
  clip_low: 0.2
  clip_high: 0.2
  image_clip_low: 0.2
  image_clip_high: 0.2
  cispo_cap: 5.0
  scale_by_std: true
  std_eps: 0.0001
  kl_weight: 0.0
opd:
  divergence: reverse_kl
  jsd_beta: 0.5
  top_k: 0
  top_k_of: student
  top_k_tail: true
  teacher_temperature: 1.0
  clip: null
trainer:
  lr: 0.01
  schedule: constant
  warmup_steps: 0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  steps_per_batch: 1
  passes: 1
  microbatch_tokens: 80
  memory_profile: false
eval:
  every: 50
  samples: 1
  max_prompts: null
checkpoint:
  every: 50
  keep: 2
parallel:
  device: auto
  ds_config: null
  timeout_seconds: 3600.0
  allow_shared_gpu: false
tracking:
  wandb: disabled
  project: mmcot-ds
  name: null
  samples_every: 10
