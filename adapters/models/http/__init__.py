"""The two ways that a request reaches a provider: directly through libcurl, or through the provider's SDK."""
