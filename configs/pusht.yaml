# PushT from state: the pusher's position, and the block's position and angle.
encoder: state
angles: [4]
width: 512
flow_steps: 6
temperature: 1
batch_size: 256
noise_draws: 1
feature_noise: 0
learning_rate: 2e-3
steps: 9000
