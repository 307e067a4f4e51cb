"""Models: transformers holds the weights, and our layers compute. Only this package knows a model family."""
