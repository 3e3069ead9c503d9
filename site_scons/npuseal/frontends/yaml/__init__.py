"""A graph's folder: a Jinja-templated YAML file, and its constants."""
