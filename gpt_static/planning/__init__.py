"""What a layout will cost in memory and time, worked out without Paddle."""
