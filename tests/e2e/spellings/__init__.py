"""Small transformers written in random, equivalent ways, and with random small changes of meaning."""
