"""LoRA adapters: which ones a request gets (`adapters`), and how they are applied (`layers`)."""
