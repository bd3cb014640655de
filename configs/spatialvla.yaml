# SpatialVLA's design on SmolVLM2-256M, not PaliGemma 2: 3D positions from ZoeDepth, and adaptive action grids. LoRA.
encoder: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
image_size: 256
depth_model: Intel/zoedepth-nyu-kitti
head: tokens
body: language-model
grid: adaptive
horizon: 4
execute: 4
tuning: lora
learning_rate: 5e-4
max_gradient: 1
steps: 20000
