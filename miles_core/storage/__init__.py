"""What a run keeps on disk: its folder, checkpoints and blobs, and the models that it reads."""
