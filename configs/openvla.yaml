# OpenVLA's design on SmolVLM2-256M, not its 7B weights: the language model decodes action tokens in order. LoRA.
encoder: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
image_size: 256
head: tokens
body: language-model
horizon: 1
execute: 1
colour_jitter: 0.2
tuning: lora
learning_rate: 5e-4
max_gradient: 1
steps: 20000
