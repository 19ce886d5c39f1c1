"""The public transformations, and inspection of their stages."""
