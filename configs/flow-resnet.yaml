# A flow-matching head on a pretrained ResNet-18 for each camera. For real images; slower than flow.
encoder: resnet18.a1_in1k
image_size: 128
keypoints: 32
width: 512
batch_size: 32
learning_rate: 3e-4
steps: 10000
