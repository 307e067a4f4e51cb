"""Opens and loads models. Each family has a `ModelSpec`, and no code outside this folder knows which family it runs."""
