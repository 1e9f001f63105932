"""Taking the trainer's weights elsewhere: to the engine, and into folders."""
