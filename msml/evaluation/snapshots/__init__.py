"""Pictures of what a model takes to be covered."""
