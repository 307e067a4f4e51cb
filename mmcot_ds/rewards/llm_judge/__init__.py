"""The built-in reward `judge`, which asks a model on an OpenAI-compatible server to score each sample."""
