"""Descriptions and integrity checks of what is on disk. No Paddle import."""
