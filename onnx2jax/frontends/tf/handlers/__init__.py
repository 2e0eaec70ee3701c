"""What the inliner does for operations that have effects, or gradients of their own."""
