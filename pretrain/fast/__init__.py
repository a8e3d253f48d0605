"""Quicker routes to the loss and gradient of the stock models. See docs/performance.md."""
