"""This package defines the typed config, and reads it from recipes, YAML files and command-line overrides."""
