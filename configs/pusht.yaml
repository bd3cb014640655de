# PushT from state: the pusher's position, and the block's position and angle.
encoder: state
angles: [4]
history: 2
width: 512
batch_size: 256
noise_draws: 1
steps: 15000
