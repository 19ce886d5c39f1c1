"""Derivatives at singular points, where the chain rule fails although the function is differentiable."""
