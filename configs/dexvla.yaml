# DexVLA's later stages on SmolVLM2-256M, not Qwen2-VL: align with --init-head, then adapt to a task with --init.
encoder: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
image_size: 256
side_cnn: true
head: diffusion
body: transformer
width: 256
depth: 4
tuning: lora
learning_rate: 5e-4
max_gradient: 1
steps: 20000
