"""Starting a run's workers, and keeping them in step."""
