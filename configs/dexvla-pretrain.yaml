# DexVLA's first stage: a diffusion transformer learns from many robots, through the small CNN and with no VLM.
encoder: cnn
embodiments: true
head: diffusion
body: transformer
width: 256
depth: 4
batch_size: 64
learning_rate: 1e-3
steps: 20000
