"""The typed config, and how it is read from recipes, YAML files and overrides."""
