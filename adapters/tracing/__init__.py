"""OpenTelemetry spans, by the GenAI conventions. Nothing is imported or done unless the app has set up an SDK."""
