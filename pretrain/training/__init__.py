"""The plan of a run, one step, evaluating, saving, and the loop that puts them in order."""
