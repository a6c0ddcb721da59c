"""Scripts that export the demo, benchmark and pretrained models. Run them as `python -m models.NAME`."""
