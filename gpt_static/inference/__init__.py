"""Running a trained model: logits, generation and evaluation."""
