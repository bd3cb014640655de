# A flow-matching head on the joints and a small CNN for each camera. Fits itself to any dataset.
encoder: cnn
