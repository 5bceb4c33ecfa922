"""What a model tells of itself: where its layers run, and how long they take."""
