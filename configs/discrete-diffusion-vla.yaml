# Discrete Diffusion VLA's design on SmolVLM2-256M, not OpenVLA's 7B: the language model unmasks action tokens. LoRA.
encoder: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
image_size: 256
head: discrete-diffusion
body: language-model
horizon: 8
noise_draws: 1
tuning: lora
learning_rate: 5e-4
max_gradient: 1
steps: 20000
