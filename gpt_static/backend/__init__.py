"""The only users of Paddle's private APIs."""
