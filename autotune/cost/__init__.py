"""What a recipe costs in FLOPs and in time."""
