# BESO on the small CNN: a transformer denoises in three steps, guided by the instruction if the data has several.
encoder: cnn
film: false  # Guidance needs features that know nothing of the goal.
head: beso
body: transformer
noise_draws: 2
learning_rate: 2e-3
ema: 0.999
steps: 6000
