"""Using a trained model: predictors, generation and scoring."""
