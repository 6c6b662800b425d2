"""Takes tokens to their experts, on this device or another, and brings back the sums of their results."""
