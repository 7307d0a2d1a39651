"""Converting checkpoints between formats, without Paddle."""
