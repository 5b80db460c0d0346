"""The AI SDK's vocabulary."""
