"""Other toolkits' checkpoints, read and written through each family's names. No Paddle import."""
