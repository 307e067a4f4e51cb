"""The losses, as pure functions on tensors, and the components that weigh and normalise them."""
