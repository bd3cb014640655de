# A flow-matching head on the state alone, with no camera.
encoder: state
batch_size: 256
