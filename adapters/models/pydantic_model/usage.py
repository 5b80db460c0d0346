"""Pydantic AI's usage under our names, for its models and for its agents."""

from pydantic_ai.usage import RequestUsage


def counts_of(usage: RequestUsage) -> dict[str, int]:
    """Pydantic AI gives zero for what a provider did not report, so zeros are left out."""
    counts = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "reasoning_tokens": usage.output_reasoning_tokens,
        "cached_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
    }
    return {name: count for name, count in counts.items() if count}
