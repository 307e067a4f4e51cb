# Trains LoRA adapters on both experts of BAGEL-7B-MoT, or of a fine-tune of it, by privileged on-policy distillation.
# The settings are sized for one 80 GB GPU.
# Set model.path and data.train to use this recipe. docs/bagel.md says how to choose rollout.flow.ask.
model:
  activation_checkpointing: true
  lora:
    rank: 32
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
  prompts: 4
  samples: 4
  max_text_tokens: 512
  max_images: 1
  slots: 16
  flow:
    height: 512
    width: 512
trainer:
  lr: 5.0e-5
  microbatch_tokens: 12288
