# SmolVLM2-256M, frozen, with a small CNN beside it and a flow head. Follows instructions, and trains on a CPU.
encoder: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
language_layers: 15
side_cnn: true
stride: 3
width: 256
batch_size: 64
learning_rate: 3e-3
weight_decay: 0.05
steps: 20000
