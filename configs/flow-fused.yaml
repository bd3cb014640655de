# A flow-matching head on frozen DINOv2-S and SigLIP-B, whose patch features are fused as in OpenVLA.
encoder: facebook/dinov2-small+google/siglip-base-patch16-224
image_size: 128
stride: 2
width: 256
batch_size: 64
learning_rate: 2e-3
steps: 10000
