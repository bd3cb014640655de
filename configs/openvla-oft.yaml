# OpenVLA-OFT's design on SmolVLM2-256M, not its 7B weights: the language model decodes a chunk in one pass. LoRA.
encoder: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
image_size: 256
head: parallel
body: language-model
horizon: 8
width: 512
colour_jitter: 0.2
tuning: lora
learning_rate: 5e-4
max_gradient: 1
steps: 20000
