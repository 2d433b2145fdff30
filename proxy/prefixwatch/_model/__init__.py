"""The values that the stages pass to each other, and that the store keeps."""
