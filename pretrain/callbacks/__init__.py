"""What happens around the steps of a run. No callback changes what is learned."""
