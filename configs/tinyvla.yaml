# TinyVLA's design on SmolVLM2-256M, not its Pythia model: a diffusion head on pooled features. LoRA.
encoder: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
image_size: 256
head: diffusion
width: 512
tuning: lora
learning_rate: 5e-4
max_gradient: 1
steps: 20000
