"""Differentiation, from IR to IR."""
