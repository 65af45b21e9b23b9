"""The TrainingJob controller."""
