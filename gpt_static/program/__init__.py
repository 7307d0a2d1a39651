"""The static programs of a step: forward, backward and update jobs."""
