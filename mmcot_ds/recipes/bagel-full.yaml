# Trains both experts of BAGEL-7B-MoT, or of a fine-tune of it, in full by privileged on-policy distillation.
# The settings are sized for eight 80 GB GPUs.
# Set model.path and data.train to use this recipe. docs/bagel.md says how to choose rollout.flow.ask.
model:
  activation_checkpointing: true
teacher:
  shard: true
routing:
  mode: privileged_wrong
loss:
  opd/wrong/text: 1.0
  opd/wrong/image: 1.0
  opd/correct/text: 1.0
  opd/correct/image: 1.0
reward:
  functions: [final_number]
rollout:
  prompts: 16
  samples: 4
  max_text_tokens: 512
  max_images: 1
  slots: 8
  release_memory: true
  flow:
    height: 512
    width: 512
trainer:
  lr: 2.0e-6
  microbatch_tokens: 12288
