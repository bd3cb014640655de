# Diffusion Policy's transformer variant, on a pretrained ResNet-18 for each camera, with 10 DDIM steps.
encoder: resnet18.a1_in1k
image_size: 96
image_shift: 6
keypoints: 32
history: 2
head: diffusion
body: transformer
prediction: epsilon
temperature: 1
width: 256
depth: 4
learning_rate: 3e-4
ema: 0.999
steps: 20000
