"""The routes that are not OpenAI's: any pipeline, health and metrics, and the admin routes."""
