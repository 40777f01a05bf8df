"""What a training run will need, from the model's config alone. docs/plan.md gives the method and its accuracy."""
