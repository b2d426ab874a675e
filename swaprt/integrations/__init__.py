"""The conventions of other libraries. Only `transformers` and `lightning` here import theirs at once."""
