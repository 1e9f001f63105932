"""The data that passes between the parts of a run, and its errors. It imports nothing else of ours."""
